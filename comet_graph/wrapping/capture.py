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
from comet_graph.wrapping import checkpoints, custom_functions, dynamo, footprint, progress, quantised  # noqa: F401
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
    trains = True  # or else the call was made with gradients off

    def wants(self, frame: Any) -> bool:
        """Whether to capture a frame that no earlier capture fits."""
        return True

    def note_captured(self, frame: Any, graphs: Sequence["Graph"]) -> None:
        pass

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
        self.inlined = checkpoints.inlined(module)
        self.trains = getattr(listener(), "trains", True)
        self.plain_bytes, self.largest_bytes = footprint.of_graph((self.inlined or module).graph)
        ending = getattr(module, "compile_subgraph_reason", None)
        self.break_reason = _describe(ending) if ending is not None and ending.graph_break else None
        tracer = private("symbolic_convert.InstructionTranslator").current_tx()
        self.is_whole = self.break_reason is None and is_entry(tracer.f_code)  # it holds all of the call
        self.codes: set[types.CodeType] = set(tracer.output.tracing_context.traced_code)
        self.placeholders = module.graph.find_nodes(op="placeholder", sort=False)
        self.subclasses = {
            position: type(x)
            for position, x in enumerate(example_inputs)
            if isinstance(x, Tensor) and not is_ordinary(type(x))
        }
        self.carriers: dict[Any, list[list[int]] | None] = {}  # what `subclasses` has found out
        self.anchor = _anchor(self.placeholders)

    def run(self, *arguments: Any) -> Any:
        call = listener()
        return self.module(*arguments) if call is None else call.run_graph(self, arguments)


def is_ordinary(cls: type[Tensor]) -> bool:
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


def is_entry(code: types.CodeType) -> bool:
    return code.co_filename == __file__ and code.co_name.startswith("wrapped_")


class Declined(BaseException):
    """An entry that takes only some graphs has run nothing."""


def new_entry(accepts: Callable[[Graph], bool] | None = None) -> Callable[..., Any]:
    """A compiled `_enter` that remembers nothing. Dynamo files its captures by code object and by back end.

    With `accepts`, a call is either one graph that it accepts, or else raises `Declined`.
    """
    made: list[Graph] = []

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        made.append(Graph(module, example_inputs))
        return made[-1].run

    def convert(frame: Any, *rest: Any) -> Any:
        with private("convert_frame.compile_lock"):
            result, graphs = _convert(original, frame, *rest), made[:]
            made.clear()
        if result.guarded_code is not None and (call := listener()) is not None:
            call.note_captured(frame, graphs)
        if accepts and is_entry(frame.f_code):
            is_one = result.guarded_code is not None and len(graphs) == 1 and graphs[0].is_whole
            if not (is_one and accepts(graphs[0])):
                raise Declined
        return result

    function = types.FunctionType(_enter.__code__.replace(co_name=f"wrapped_{next(_SERIAL)}"), globals())
    context = private("optimize")(backend, **_ISOLATED)
    original: Any = getattr(context, "callback", None)
    if original is not None:
        vars(convert)["_torchdynamo_orig_backend"] = original  # Dynamo follows these to the back end
        context.callback = convert
    elif accepts:  # Dynamo is switched off
        raise Declined
    return context(function)  # type: ignore[no-any-return]


def _convert(original: Callable[..., Any], frame: Any, *rest: Any) -> Any:
    """Dynamo calls this with each frame that no capture fits."""
    call, code = listener(), frame.f_code
    is_skipped = private("trace_rules.check")(code) and code.co_name != "forward"  # Dynamo will note that for good
    if call is None or not (is_skipped or call.wants(frame)):
        return _as_it_is(callees_too=False)
    name = type(frame.f_locals["self"]).__name__ if "self" in frame.f_locals else code.co_name
    reasons = private("utils.graph_break_reasons")
    known = len(reasons)
    line = contextlib.nullcontext() if is_skipped else progress.shown(f"capturing {name}")
    with dynamo.corrected(call.floats_vary, call.note_uncaptured), line:
        try:
            result = original(frame, *rest)
            return result if result.apply_to_code else _as_it_is(callees_too=True)  # under a dispatch mode
        except dynamo.NotThisTime:
            return _as_it_is(callees_too=True)
        except CometError:
            raise
        except Exception as error:  # those that Dynamo won't suppress
            call.note_uncaptured(f"{dynamo.FAILED}: {first_line(error)} ({code.co_filename}:{code.co_firstlineno})")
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
