"""Optimization of the node networks on CPUs and GPUs."""
