"""TIFF images and stacks, read by tifffile."""
