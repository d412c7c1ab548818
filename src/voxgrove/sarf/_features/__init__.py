"""Features of voxels and supervoxels."""
