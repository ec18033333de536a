"""Imports a module of kernels on first use."""

import functools
import importlib
from types import ModuleType


@functools.cache
def kernels(name: str) -> ModuleType | None:
    """None if Numba doesn't load. The codec warns of that."""
    try:
        return importlib.import_module(f"comet_graph.native.{name}")
    except ImportError:
        return None
