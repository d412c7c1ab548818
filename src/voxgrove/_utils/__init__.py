"""General-purpose utilities that depend on neither images nor trees."""
