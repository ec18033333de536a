"""Turns ONNX operators, their patterns and captured calls into region kernels."""
