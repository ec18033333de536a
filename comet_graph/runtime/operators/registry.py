"""The table of operators and their traits."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from comet_graph.runtime.transfers import moved_to

Function = TypeVar("Function", bound=Callable[..., Any])


class Keeps(enum.Enum):
    """What autograd keeps for an operator's backward. The values are the wording of docs/operators.md."""

    NOTHING = "nothing"
    INPUTS = "inputs"
    OUTPUT = "output"
    BOTH = "inputs and output"
    FACTORS = "each factor, if the other needs a gradient"
    DIVISOR = "the divisor, and the dividend if the divisor needs a gradient"
    INDICES = "indices or condition"
    MASK = "a mask"


@dataclasses.dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    keeps: Keeps
    host: tuple[int, ...]  # positions of inputs that are read as Python numbers
    view: bool  # the output shares the first input's memory
    ignores: tuple[str, ...]  # attributes that have no effect on the supported types
    domain: str


OPERATORS: dict[str, Operator] = {}


def operator(
    keeps: Keeps = Keeps.NOTHING,
    *,
    host: tuple[int, ...] = (),
    view: bool = False,
    ignores: tuple[str, ...] = (),
    domain: str = "",
) -> Callable[[Function], Function]:
    """Register a function under its own name. A `Literal` annotation lists an attribute's supported values."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def call(*inputs: Any, **attributes: Any) -> Any:
            return function(*_on_one_device(inputs, host), **attributes)

        OPERATORS[function.__name__] = Operator(call, keeps, host, view, ignores, domain)
        return cast(Function, call)

    return register


def _on_one_device(inputs: Sequence[Any], host: tuple[int, ...]) -> Sequence[Any]:
    """Tensors computed from shapes live on the CPU. They move when they meet data on another device."""
    data = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and i not in host}
    device = next((x.device for x in data.values() if not x.is_cpu), None)
    if device is None:
        return inputs
    return [moved_to(x, device) if i in data else x for i, x in enumerate(inputs)]
