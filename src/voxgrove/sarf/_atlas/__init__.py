"""Atlas registration and priors."""
