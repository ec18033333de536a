"""Pickles of a generated model. They hold tensors and plain data, and of our names only `blank_model`."""

import hashlib
import linecache
from typing import TYPE_CHECKING, Any

from torch import nn

from comet_graph import migrations
from comet_graph.errors import CometError
from comet_graph.runtime.bounds.manager import Manager

if TYPE_CHECKING:
    from comet_graph.runtime.network import Network

VERSION = 2
_VERSION_KEY = "_pickle_version"


def model_class(source: str) -> Any:
    """The `Model` that generated source defines."""
    name = f"<comet-graph model {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # for tracebacks
    scope: dict[str, Any] = {"__name__": "comet_graph.generated"}
    exec(compile(source, name, "exec"), scope)
    model = scope["Model"]
    # No import finds this class, so a pickled module carries its source.
    model.__reduce__ = lambda self: (blank_model, (source,), self.__getstate__())
    model.__getstate__, model.__setstate__ = state_of, restore
    return model


def blank_model(source: str) -> "Network":
    """Pickles name this function, so it never moves."""
    migrations.supply_old_names()
    model = model_class(source)
    blank: Network = model.__new__(model)
    return blank


def state_of(net: "Network") -> dict[str, Any]:
    state = nn.Module.__getstate__(net)
    state.pop("_batch_norms", None)  # made again on demand
    return state | {"_comet": net._comet.state(), _VERSION_KEY: VERSION}


def restore(net: "Network", state: dict[str, Any]) -> None:
    state = dict(state) if _VERSION_KEY in state else migrations.network_state(state)
    if (version := state.pop(_VERSION_KEY, VERSION)) > VERSION:
        raise CometError(f"This pickled model has version {version}, and we read up to {VERSION}. Upgrade comet-graph.")
    manager = Manager(net.edges, net.policy)
    manager.restore(state["_comet"])
    nn.Module.__setstate__(net, state | {"_comet": manager})
