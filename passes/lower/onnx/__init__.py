"""Fusions of ONNX operators, and their rules for becoming kernels."""
