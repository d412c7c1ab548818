"""Foreground masking, cropping and intensity normalization."""
