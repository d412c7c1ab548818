"""Voxel grids, orientation and resampling."""
