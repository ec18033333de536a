"""PyTorch's modes: those that an error must not leave on, and those under which only the plain module will do."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def modes_restored() -> Iterator[None]:
    """After an error. In a graph a `with` block is two calls, and the second hasn't run."""
    trains = torch.is_grad_enabled()
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(trains)
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        for _ in range(torch.autocast_increment_nesting() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


def is_checkpointed() -> bool:
    """Inside the user's checkpoint nothing is held anyway."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def is_transformed() -> bool:
    """Under torch.func, forward-mode gradients or a tracer, only the plain module will do."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )
