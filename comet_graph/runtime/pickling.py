"""Pickles of a generated model. They hold tensors and plain data, and of our names only `blank_model`."""

import hashlib
import linecache
from typing import Any


def model_class(source: str) -> Any:
    """The `Model` that generated source defines."""
    name = f"<comet-graph model {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # for tracebacks
    scope: dict[str, Any] = {"__name__": "comet_graph.generated"}
    exec(compile(source, name, "exec"), scope)
    model = scope["Model"]
    # No import finds this class, so a pickled module carries its source.
    model.__reduce__ = lambda self: (blank_model, (source,), self.__getstate__())
    return model


def blank_model(source: str) -> Any:
    """Pickles name this function, so it never moves."""
    model = model_class(source)
    return model.__new__(model)
