"""Readers that turn a model file into an ONNX graph."""
