"""Probability maps, post-processing and output files."""
