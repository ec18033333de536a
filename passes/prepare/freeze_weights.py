"""Apply the user's --freeze and --unfreeze patterns, in that order."""

import difflib
import fnmatch
from collections.abc import Sequence

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.annotations import Role, role, set_frozen_statistics, set_role
from comet_graph.ir.queries import is_float
from comet_graph.passes.prepare.weight_uses import WeightUses


def freeze_weights(graph: ir.Graph, freeze: Sequence[str], unfreeze: Sequence[str]) -> None:
    """A pattern acts on the weights it matches. Only if it matches none does it reach statistics or constants,
    so that 'layer4.*' means the weights of layer4 and not its epsilons."""
    for pattern in _patterns(freeze):
        matched = _matching(graph, pattern, "--freeze")
        for value in _weights(matched):
            set_role(value, Role.FROZEN, f"frozen by the pattern {pattern!r}")
        if not _weights(matched):
            for node in (node for value in matched for node in _keeps_statistics_of(value)):
                set_frozen_statistics(node)
    for pattern in _patterns(unfreeze):
        matched = _matching(graph, pattern, "--unfreeze")
        for value in _weights(matched) or _trainable(graph, matched, pattern):
            set_role(value, Role.PARAMETER, f"released by the pattern {pattern!r}")


def _patterns(given: Sequence[str] | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or []


def _weights(values: list[ir.Value]) -> list[ir.Value]:
    return [value for value in values if role(value) in (Role.PARAMETER, Role.FROZEN)]


def _keeps_statistics_of(value: ir.Value) -> list[ir.Node]:
    return [node for node, index in value.uses() if node.op_type == "BatchNormalization" and index >= 3]


def _matching(graph: ir.Graph, pattern: str, flag: str) -> list[ir.Value]:
    floats = {name: value for name, value in graph.initializers.items() if is_float(value)}
    matched = [value for name, value in floats.items() if name == pattern or fnmatch.fnmatchcase(name, pattern)]
    if not matched:
        names = [str(value.name) for value in _weights(list(floats.values()))]
        close = difflib.get_close_matches(pattern, names, cutoff=0.4) or names[:3]
        raise CometError(f"{flag} {pattern!r} matches no weight. A pattern must match a whole name, such as {close}.")
    return matched


def _trainable(graph: ir.Graph, values: list[ir.Value], pattern: str) -> list[ir.Value]:
    uses = WeightUses(graph)
    found = [value for value in values if uses.of(value) and not _keeps_statistics_of(value)]
    if not found:
        raise CometError(
            f"--unfreeze {pattern!r} matches only running statistics or settings, such as {values[0].name!r}, "
            "which have no gradient. Name a weight or a table."
        )
    return found
