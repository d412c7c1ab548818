"""Loading and caching of cases."""
