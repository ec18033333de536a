"""Train in less memory, with error-bounded activation compression."""

import importlib
from typing import TYPE_CHECKING, Any

from comet_graph.errors import CometError, CometWarning

if TYPE_CHECKING:
    from comet_graph.api import export_onnx, load, rewrite
    from comet_graph.codec import compress, decompress
    from comet_graph.control import attach, compression_state, exact, launches, report, restore_compression
    from comet_graph.estimate_api import estimate
    from comet_graph.wrapping import wrap

__all__ = [
    "CometError",
    "CometWarning",
    "attach",
    "compress",
    "compression_state",
    "decompress",
    "estimate",
    "exact",
    "export_onnx",
    "launches",
    "load",
    "report",
    "restore_compression",
    "rewrite",
    "wrap",
]

# Imported on first use, so that `comet-graph --help` needs no torch and a generated model needs no compiler.
_HOMES = {
    "api": ("export_onnx", "load", "rewrite"),
    "codec": ("compress", "decompress"),
    "control": ("attach", "compression_state", "exact", "launches", "report", "restore_compression"),
    "estimate_api": ("estimate",),
    "wrapping": ("wrap",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"comet_graph.{home}"), name)
    raise AttributeError(f"module 'comet_graph' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
