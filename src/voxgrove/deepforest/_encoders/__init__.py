"""Fixed encoders that produce the inputs of the networks."""
