"""Loader for tables with one row per case."""
