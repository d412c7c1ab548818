"""Losses and split statistics for each type of target."""
