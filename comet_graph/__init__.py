"""Train in less memory, with error-bounded activation compression."""

from comet_graph.errors import CometError

__all__ = ["CometError"]
