"""Holds what backward reads: kept, compressed, derived or spilled."""
