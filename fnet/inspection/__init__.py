"""Looking inside a model, and at the machine."""
