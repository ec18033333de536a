"""Baselines, and the measurements behind `bench`, `verify` and `study`."""
