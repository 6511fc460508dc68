"""Seeing how data flows through a user's `forward`, one JAX operation at a time."""
