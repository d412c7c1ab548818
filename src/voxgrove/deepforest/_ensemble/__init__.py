"""Construction and traversal of the trees."""
