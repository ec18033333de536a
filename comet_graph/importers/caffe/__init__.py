"""Reads Caffe nets, weights and solvers into plain ONNX. Caffe itself is not needed."""

from comet_graph.importers.caffe.caffemodel import read_mean
from comet_graph.importers.caffe.reader import read

__all__ = ["read", "read_mean"]
