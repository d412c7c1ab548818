"""Loaders for directory layouts, one module per layout."""
