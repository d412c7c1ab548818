"""Content hashes, and the disk cache that implements the parameter `memory`."""
