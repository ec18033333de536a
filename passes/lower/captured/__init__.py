"""Lowers a graph that TorchDynamo captured. A call becomes a kernel only if a rule understands all of it."""
