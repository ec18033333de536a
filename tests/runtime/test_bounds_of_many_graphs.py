"""One manager for all the graphs of a module."""

from comet_graph.runtime.bounds.manager import Manager, Pass
from comet_graph.runtime.spec import Edge, Policy
from comet_graph.runtime.storage.bound import Bound

COMPRESS = Edge("compress")


def test_an_edge_keeps_its_bound_over_a_recapture_and_a_restore():
    manager, resumed = Manager({"a": COMPRESS}, Policy()), Manager({}, Policy())
    manager.bounds["a"] = Bound(0.7)
    manager.add_edges({"a": COMPRESS, "b": COMPRESS})
    resumed.restore(manager.state())
    assert resumed.state() == manager.state()
    resumed.add_edges({"a": COMPRESS})
    assert resumed.bounds == {"a": Bound(0.7)}


def test_a_graph_that_keeps_a_value_is_not_overruled_by_another():
    current = Pass(Manager({"a": COMPRESS}, Policy()), 1)
    assert current.bound("a", COMPRESS) == Bound(0.1)
    assert current.bound("a", Edge("keep")) is current.bound("a", None) is None


def test_no_two_values_share_a_dither():
    passes = [Pass(Manager({}, Policy(), salt), 1) for salt in (1, 2)]
    assert len({current.seed("saved", use) for current in passes for use in range(2)}) == 4
