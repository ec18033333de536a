"""Where TorchDynamo would change what code does, this has it run that code as it is.

The corrections are in place only while Dynamo converts a frame for us, and other threads' compilers wait meanwhile.
"""

import contextlib
import dis
import functools
import itertools
import logging
import pkgutil
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

from comet_graph.errors import CometError, first_line

FAILED = "Dynamo failed"
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be ignored
    "trace_numpy": False,  # or NumPy's random numbers would come from another generator
    "trace_autograd_ops": False,  # a graph that differentiates itself can't be cut into regions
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
_LOGGING = ("debug", "info", "warning", "error", "log", "info_once", "warning_once", "warning_advice")
_LOGGERS = ("convert_frame", "variables.tensor", "variables.torch", "symbolic_convert", "variables.builtin")
# These ask `is_compiling()` in order to leave out shortcuts that look at the data, each of which would end the graph.
_TOLD_OF_CAPTURE = ("torch.", "transformers.", "kernels.", "comet_graph.")
_EXCEPT = "torch.nn.modules.transformer"  # its shortcut gives padding other values
# Calls that raise for some contents, such as a matrix that isn't positive definite, and that code tries on purpose.
_FALLIBLE = ("linalg_", "cholesky", "inverse", "svd", "lu", "multinomial")

_CORRECTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


class NotThisTime(BaseException):
    """The frame, and all that it calls, must run as it is just once. Dynamo doesn't catch this."""


@functools.cache
def private(name: str) -> Any:
    """A name inside `torch._dynamo`, which promises nothing from one version to the next."""
    try:
        return pkgutil.resolve_name(f"torch._dynamo.{name}")
    except (ImportError, AttributeError) as error:
        raise CometError(
            f"wrap needs torch._dynamo.{name}, which PyTorch {torch.__version__} doesn't have. "
            "Upgrade comet-graph, or install PyTorch 2.14."
        ) from error


def corrects(owner: str, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function is called in place of that one of Dynamo's, with the original as its first argument."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _CORRECTIONS[owner, name] = function
        return function

    return register


def end_graph(reason: str) -> NoReturn:
    """The call that is being traced runs as it is."""
    private("exc.unimplemented")(gb_type=reason, context="", explanation=reason, hints=[])
    raise AssertionError


@contextlib.contextmanager
def corrected(floats_vary: bool, note: Callable[[str], None]) -> Iterator[None]:
    """Kernels need a dropout ratio or the like as a constant, so floats are constants unless they keep changing."""

    def divert(record: logging.LogRecord) -> bool:
        """Dynamo warns of each thing that it can't follow. That goes to the report instead."""
        if record.levelno == logging.WARNING and record.exc_info and record.exc_info[1] is not None:
            note(f"{FAILED}: {first_line(record.exc_info[1])}")
        return record.levelno != logging.WARNING

    # Messages are written when the graph has run, instead of breaking it. Libraries add methods to Logger.
    logs = {print, warnings.warn, *(getattr(logging.Logger, name, print) for name in _LOGGING)}
    logs |= private("config").reorderable_logging_functions
    settings = _SETTINGS | {"specialize_float": not floats_vary, "reorderable_logging_functions": logs}
    with private("convert_frame.compile_lock"), contextlib.ExitStack() as stack:
        for name in settings:
            private(f"config.{name}")
        stack.enter_context(private("config").patch(settings))
        for (owner, name), function in _CORRECTIONS.items():
            stack.enter_context(mock.patch.object(private(owner), name, _around(private(f"{owner}.{name}"), function)))
        for name in _LOGGERS:
            logger = logging.getLogger(f"torch._dynamo.{name}")
            logger.addFilter(divert)
            stack.callback(logger.removeFilter, divert)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\._dynamo|torch\._subclasses")
        yield


def _around(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(original, *args, **kwargs)


@corrects("variables.misc.RandomVariable", "is_supported_random_obj")
@corrects("variables.user_defined.UserDefinedObjectVariable", "_supported_random_functions")
def _no_generator_is_known(original: Any, *_: Any) -> frozenset[Any]:
    """Dynamo would draw while it captures, and then repeat those draws, and the state after them, on every call."""
    return frozenset()


@corrects("variables.misc.RandomVariable", "__init__")
def _new_generator(original: Any, *_: Any, **__: Any) -> None:
    end_graph("Python's random numbers are drawn outside the graph")


@corrects("variables.nn_module", "initialize_lazy_module")
def _lazy_layer(original: Any, tx: Any, module: torch.nn.Module, *_: Any) -> None:
    """Dynamo would make its weights ahead of the draws before it, and then rewind the generator."""
    if "_initialize_hook" in vars(module):
        raise NotThisTime


@corrects("variables.nn_module.UnspecializedNNModuleVariable", "manually_trace_nn_module_getattr")
def _registered_attribute(original: Any, variable: Any, tx: Any, name: str) -> Any:
    """A submodule, weight or buffer is found only as long as `__dict__` has nothing of that name."""
    if variable.source is not None and name not in vars(variable.value):
        guard = functools.partial(private("guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT"), attr=name)
        private("guards.install_guard")(variable.source.make_guard(guard))
    return original(variable, tx, name)


@corrects("variables.misc.DebuggingVariable", "call_function")
def _message(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo only writes the messages of its outermost frame, and a tensor may have changed by then."""
    shown: list[Any] = []
    private("variables.VariableTracker").visit(shown.append, args)
    if any(isinstance(each, private("variables.TensorVariable")) for each in shown):
        end_graph("A message shows a tensor")
    return original(variable, tx.output.root_tx, args, kwargs)


@corrects("variables.functions.WrapperUserFunctionVariable", "call_function")
def _cached_function(original: Any, variable: Any, tx: Any, *rest: Any) -> Any:
    """Dynamo ignores `lru_cache`, so a tensor would be made, or a message written, on every call."""
    if not hasattr(variable.wrapper_obj, "cache_info"):
        return original(variable, tx, *rest)
    calls, messages = _calls_so_far(tx), len(tx.output.root_tx.debug_locals)
    result = original(variable, tx, *rest)
    if _calls_so_far(tx) > calls or len(tx.output.root_tx.debug_locals) > messages:
        end_graph("A cached function makes a tensor or writes a message")
    return result


def _calls_so_far(tx: Any) -> int:
    return len(tx.output.graph.nodes) - len(tx.output.graph.find_nodes(op="placeholder", sort=False))


@corrects("variables.torch.TorchInGraphFunctionVariable", "call_function")
def _is_compiling(original: Any, variable: Any, tx: Any, *rest: Any) -> Any:
    """Code takes the branch that it takes in the plain module."""
    if getattr(variable.value, "__name__", "") in ("is_compiling", "is_dynamo_compiling"):
        asker = tx
        while asker is not None and asker.f_code.co_name.lstrip("_").startswith("is_"):  # it asks for its caller
            asker = asker.parent
        name = "" if asker is None else str(asker.f_globals.get("__name__"))
        if not name.startswith(_TOLD_OF_CAPTURE) or name == _EXCEPT:
            return private("variables.ConstantVariable").create(False)
    return original(variable, tx, *rest)


@corrects("output_graph.SubgraphTracer", "create_proxy")
def _tried_call(original: Any, tracer: Any, kind: str, target: Any, *rest: Any, **more: Any) -> Any:
    """An error in a graph comes too late for the `except` clauses of the code that it was made from."""
    if kind.startswith("call") and str(getattr(target, "__name__", target)).startswith(_FALLIBLE):
        tx = tracer.output_graph.current_tx
        while tx is not None:
            if tx.current_instruction.exn_tab_entry is not None and _has_except(tx.f_code):
                end_graph("A call that may fail is inside a try block")
            tx = tx.parent
    return original(tracer, kind, target, *rest, **more)


def _has_except(code: types.CodeType) -> bool:
    names = [each.opname for each in dis.get_instructions(code)]
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
