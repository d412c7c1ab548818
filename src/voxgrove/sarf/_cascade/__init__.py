"""Training and application of the stage forests."""
