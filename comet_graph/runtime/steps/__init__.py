"""Runs regions, forward and backward, a tile at a time."""
