"""Nested SLIC supervoxels."""
