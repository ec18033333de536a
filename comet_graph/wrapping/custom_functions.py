"""A custom `autograd.Function` stays in the graph as one opaque call of the user's own code.

Dynamo would freeze its backward as it is at the time of forward, and hide what it saves.
"""

import functools
from collections.abc import Callable
from typing import Any

from comet_graph.wrapping.dynamo import corrects, end_graph, private


@corrects("variables.misc.AutogradFunctionVariable", "call_apply")
def _apply(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces it all the same, and refuses if it has side effects or needs the data."""
    cls, known = variable.fn_cls, set(tx.output.graph.nodes)
    result = original(variable, tx, args, kwargs)
    added = [node for node in tx.output.graph.nodes if node not in known]
    traced = [node for node in added if getattr(node.target, "__name__", "") == "autograd_function_apply"]
    if not traced or cls.__module__.startswith("torch."):
        return result
    if not all(map(_fits_in_a_graph, (*args, *kwargs.values()))):
        end_graph(f"The custom autograd function {cls.__name__} takes an object")
    for node in (*traced[-1].users, traced[-1]):
        tx.output.remove_node(node)
    given = private("utils.proxy_args_kwargs")(args, kwargs)
    return private("variables.builder.wrap_fx_proxy")(tx, tx.output.create_proxy("call_function", _caller(cls), *given))


def _fits_in_a_graph(argument: Any) -> bool:
    argument = argument.realize()
    if isinstance(argument, private("variables.TupleVariable")):
        return all(map(_fits_in_a_graph, argument.items))
    kinds = "tensor.TensorVariable", "tensor.SymNodeVariable", "ConstantVariable"
    return isinstance(argument, tuple(private(f"variables.{kind}") for kind in kinds))


@functools.lru_cache(maxsize=256)
def _caller(cls: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return cls.apply(*args, **kwargs)

    call.__name__ = call.__qualname__ = cls.__name__
    return call
