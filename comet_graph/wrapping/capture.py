"""TorchDynamo, set up to hand over each graph that it finds and to run all other code as it is."""

import contextlib
import inspect
import itertools
import logging
import re
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import graph_break_reasons
from torch._dynamo.variables.misc import DebuggingVariable

from comet_graph.errors import first_line
from comet_graph.wrapping.outputs import Keys, without_others
from comet_graph.wrapping.replays import replace_calls
from comet_graph.wrapping.ties import mark_tied_tables

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be ignored
    "trace_numpy": False,  # or NumPy's random numbers would come from another generator
    "capture_autograd_function": False,  # or a custom backward would be frozen as it is at the time of forward
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": True,  # a step counter is no reason to capture again
    "suppress_errors": True,
    "fail_on_recompile_limit_hit": False,
    "error_on_recompile": False,
    "optimize_ddp": False,  # regions are short enough for gradients to be sent early
    "automatic_dynamic_shapes": True,
    # These count by code object, whichever module it serves. `Session` has a limit of its own.
    "recompile_limit": 2**12,
    "accumulated_recompile_limit": 2**16,
}
# Where PyTorch can, it keeps our captures from counting towards the limit of the user's own torch.compile.
_ISOLATED = {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
_LOGGING = ("debug", "info", "warning", "error", "log", "info_once", "warning_once", "warning_advice")
_HOOK_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
FAILED = "Dynamo failed"
_SERIAL = itertools.count()


class Listener(Protocol):
    def run_graph(self, graph: "Graph", arguments: Sequence[Any]) -> Any: ...

    def note_uncaptured(self, reason: str) -> None: ...


_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)
listener = _LISTENER.get


class Graph:
    """A captured graph. Its weights are arguments, so after a graph break it may serve many equal submodules."""

    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.tied = mark_tied_tables(module)
        replace_calls(module)
        self.module = module
        ending = getattr(module, "compile_subgraph_reason", None)
        self.break_reason = _describe(ending) if ending is not None and ending.graph_break else None
        frame = InstructionTranslator.current_tx().f_code
        self.is_whole = self.break_reason is None and frame.co_filename == __file__  # it holds all of the call
        self.placeholders = module.graph.find_nodes(op="placeholder", sort=False)
        self.subclasses = {
            position: type(x)
            for position, x in enumerate(example_inputs)
            if isinstance(x, Tensor) and not _is_ordinary(type(x))
        }
        self.anchor = _anchor(self.placeholders)

    def run(self, *arguments: Any) -> Any:
        call = listener()
        return self.module(*arguments) if call is None else call.run_graph(self, arguments)


def _is_ordinary(cls: type[Tensor]) -> bool:
    is_inert = cls is Tensor or cls.__torch_function__ is nn.Parameter.__torch_function__
    return is_inert and cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def _anchor(placeholders: Sequence[fx.Node]) -> tuple[int, int] | None:
    """The position of an argument that is a weight of the frame's `self`, and how many names lead from there to it."""
    for position, node in enumerate(placeholders):
        source = str(getattr(getattr(node, "_dynamo_source", None), "name", ""))
        if re.fullmatch(r"L\['\w+'\](\._modules\['[^']*'\])*\._parameters\['[^']*'\]", source):
            return position, source.count("._modules[") + 1
    return None


def _describe(ending: Any) -> str:
    place = f" ({ending.user_stack[-1].filename}:{ending.user_stack[-1].lineno})" if ending.user_stack else ""
    return ending.reason.strip().partition("\n")[0] + place


def _enter(self: Any, function: Callable[..., Any], keys: Keys | None, args: Any, kwargs: Any) -> Any:
    result = function(self, *args, **kwargs)
    return result if keys is None else without_others(result, keys)


def new_entry() -> Callable[..., Any]:
    """A compiled `_enter` that remembers nothing. Dynamo files its captures by code object and by back end."""
    function = types.FunctionType(_enter.__code__.replace(co_name=f"wrapped_{next(_SERIAL)}"), globals())
    return torch.compile(function, backend=lambda *given: Graph(*given).run, **_ISOLATED)  # type: ignore[call-overload]


def global_hooks() -> tuple[int, ...]:
    """Those on all modules, which Dynamo's guards don't notice, and dispatch modes, which make it give up for good."""
    hooks = (key for kind in _HOOK_KINDS for key in getattr(nn.modules.module, f"_global_{kind}_hooks"))
    return (*hooks, *[-1] * torch._C._len_torch_dispatch_stack())


@contextlib.contextmanager
def capturing(call: Listener, floats_vary: bool) -> Iterator[None]:
    """Kernels need a dropout ratio or the like as a constant, so floats are constants unless they keep changing."""
    # Messages are written when the graph has run, instead of breaking it. Libraries add methods to Logger.
    logs = {print, warnings.warn, *(getattr(logging.Logger, name, print) for name in _LOGGING)}
    logs |= torch._dynamo.config.reorderable_logging_functions
    varying = {"specialize_float": not floats_vary, "reorderable_logging_functions": logs}
    token, known = _LISTENER.set(call), len(graph_break_reasons)
    try:
        with torch._dynamo.config.patch(_SETTINGS | varying):
            yield
    finally:
        _LISTENER.reset(token)
        for reason in graph_break_reasons[known:]:  # some end no graph
            call.note_uncaptured(_describe(reason))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For calls that are likely to capture. Python forgets which warnings it has shown, so not for every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\._dynamo|torch\._subclasses")
        yield


def _divert(record: logging.LogRecord) -> bool:
    """Dynamo warns of each thing that it can't follow. Inside a wrapped module, that goes to the report instead."""
    call = listener()
    if call is None or record.levelno != logging.WARNING:
        return True
    if record.exc_info and record.exc_info[1] is not None:
        call.note_uncaptured(f"{FAILED}: {first_line(record.exc_info[1])}")
    return False


def _defer_message(variable: DebuggingVariable, tx: Any, *rest: Any) -> Any:
    """Dynamo only writes the messages of its outermost frame, and would lose those of a submodule."""
    return _DEFER_MESSAGE(variable, tx if listener() is None else tx.output.root_tx, *rest)


_DEFER_MESSAGE = DebuggingVariable.call_function
DebuggingVariable.call_function = _defer_message  # type: ignore[method-assign, assignment]
for _name in ("convert_frame", "variables.tensor", "variables.torch", "symbolic_convert", "variables.builtin"):
    logging.getLogger(f"torch._dynamo.{_name}").addFilter(_divert)
