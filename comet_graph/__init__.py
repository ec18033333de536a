"""Train in less memory, with error-bounded activation compression."""

from comet_graph.codec import compress, decompress
from comet_graph.errors import CometError

__all__ = ["CometError", "compress", "decompress"]
