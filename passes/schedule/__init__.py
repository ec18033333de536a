"""Decides regions, tiles, and what happens to each value that backward reads."""
