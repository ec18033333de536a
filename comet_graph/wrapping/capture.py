"""TorchDynamo, set up to hand over each graph that it finds and to run all other code as it is."""

import contextlib
import inspect
import itertools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn

from comet_graph.errors import CometError, first_line
from comet_graph.wrapping import checkpoints, dynamo, quantised
from comet_graph.wrapping.dynamo import private
from comet_graph.wrapping.outputs import Keys, without_others
from comet_graph.wrapping.replays import replace_recurrent_layers
from comet_graph.wrapping.ties import mark_tied_tables

# Where PyTorch can, it keeps our captures from counting towards the limit of the user's own torch.compile.
_ISOLATED = {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
_HOOK_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
_SERIAL = itertools.count()


class Listener:
    """Decides what is captured during one call, and runs the graphs."""

    floats_vary = False

    def wants(self, frame: Any) -> bool:
        """Whether to capture a frame that no earlier capture fits."""
        return True

    def run_graph(self, graph: "Graph", arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def note_uncaptured(self, reason: str) -> None:
        pass


_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)
listener = _LISTENER.get


class Graph:
    """A captured graph. Its weights are arguments, so after a graph break it may serve many equal submodules."""

    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.tied = mark_tied_tables(module)
        replace_recurrent_layers(module)
        checkpoints.make_runnable(module)
        self.module = module
        ending = getattr(module, "compile_subgraph_reason", None)
        self.break_reason = _describe(ending) if ending is not None and ending.graph_break else None
        frame = private("symbolic_convert.InstructionTranslator").current_tx().f_code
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
    is_inert = (
        cls is Tensor or cls.__torch_function__ is nn.Parameter.__torch_function__ or quantised.is_packed_weight(cls)
    )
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
    context = private("optimize")(lambda *given: Graph(*given).run, **_ISOLATED)
    if hasattr(context, "callback"):  # unless Dynamo is switched off
        context.callback = _Converter(context.callback)
    return context(function)  # type: ignore[no-any-return]


class _Converter:
    """Dynamo calls this with each frame that no capture fits."""

    def __init__(self, convert: Callable[..., Any]) -> None:
        self._torchdynamo_orig_backend = convert  # Dynamo follows these to the back end

    def __call__(self, frame: Any, *rest: Any) -> Any:
        call = listener()
        if call is None or not call.wants(frame):
            return _as_it_is(callees_too=False)
        with dynamo.corrected(call.floats_vary, call.note_uncaptured):
            reasons = private("utils.graph_break_reasons")
            known = len(reasons)
            try:
                result = self._torchdynamo_orig_backend(frame, *rest)
                return result if result.apply_to_code else _as_it_is(callees_too=True)  # under a dispatch mode
            except dynamo.NotThisTime:
                return _as_it_is(callees_too=True)
            except CometError:
                raise
            except Exception as error:  # those that Dynamo won't suppress
                call.note_uncaptured(f"{dynamo.FAILED}: {first_line(error)}")
                return private("types.ConvertFrameReturn")()
            finally:
                for reason in reasons[known:]:  # some end no graph
                    call.note_uncaptured(_describe(reason))
                del reasons[known:]


def _as_it_is(callees_too: bool) -> Any:
    """For this run of the frame only."""
    actions = private("types.FrameAction")
    strategy = private("types.FrameExecStrategy")(actions.SKIP, actions.SKIP if callees_too else actions.DEFAULT)
    return private("types.ConvertFrameReturn")(strategy, apply_to_code=False)


def global_hooks() -> tuple[int, ...]:
    """Those on all modules, which Dynamo's guards don't notice, and dispatch modes, which make it give up for good."""
    hooks = (key for kind in _HOOK_KINDS for key in getattr(nn.modules.module, f"_global_{kind}_hooks"))
    return (*hooks, *[-1] * torch._C._len_torch_dispatch_stack())


@contextlib.contextmanager
def capturing(call: Listener) -> Iterator[None]:
    token = _LISTENER.set(call)
    try:
        yield
    finally:
        _LISTENER.reset(token)
