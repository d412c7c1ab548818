"""Input validation, covariates and training batches."""
