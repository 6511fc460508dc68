"""The module core: `Module`, its `Scope`, and the side inputs that travel with a pass."""
