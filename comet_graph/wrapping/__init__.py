"""`wrap`: the same savings for a PyTorch module, on its own weights."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from comet_graph.errors import CometError, CometWarning
from comet_graph.runtime.network import manager_of
from comet_graph.settings import Settings
from comet_graph.wrapping.borrowed import Variant, make_variant
from comet_graph.wrapping.torch_call import Call, plain_attributes

MOST_TRACES = 8
_STATE_KEY = "comet_graph"


def wrap(module: nn.Module, example_inputs: Any, **options: Any) -> nn.Module:
    """Return a module that computes what `module` does, on the same parameters and buffers, in less memory.

    `example_inputs` is a tensor, a tuple of positional arguments or a mapping of keyword arguments. The options are
    those of `rewrite` that concern compression: policy, error_bounds, noise_share, batch, memory_budget and so on.
    """
    if not isinstance(module, nn.Module) or isinstance(module, Wrapped | torch.jit.ScriptModule):
        raise CometError(f"wrap takes a plain torch.nn.Module, not a {type(module).__name__}.")
    known = [field.name for field in dataclasses.fields(Settings) if field.name != "device"]
    if unknown := sorted(set(options) - set(known)):
        raise CometError(f"wrap has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    call = _example_call(module, example_inputs)
    if options.get("memory_budget") is not None:
        options.setdefault("batch", call.batch)
    wrapped = Wrapped(module, Settings(**{name: value for name, value in options.items() if value is not None}))
    # Libraries hand out pretrained models in eval(), but it is train() that this is for.
    with _in_training(module):
        wrapped._trace(call.with_batch(2) if call.batch == 1 else call)
    return wrapped


def _example_call(module: nn.Module, example: Any) -> Call:
    args = () if isinstance(example, Mapping) else example if isinstance(example, tuple | list) else (example,)
    try:
        call = Call.of(module, args, example if isinstance(example, Mapping) else {})
    except (TypeError, CometError) as error:
        raise CometError(f"The example inputs don't suit {type(module).__name__}.forward: {error}") from error
    if not call.tensors:
        raise CometError("The example inputs hold no tensor. Pass a batch, as in wrap(module, (images,)).")
    return call


@contextlib.contextmanager
def _in_training(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        if not module.training:
            module.train()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


class Wrapped(nn.Module):
    """Stands in for a module: it has the same submodules, parameters, buffers and state_dict.

    A trace holds for one set of modes, frozen weights and argument kinds, and for a range of sizes. A call outside
    all traces makes a new one. A call that needs no gradient keeps nothing anyway, so the module itself takes it.
    """

    _module: nn.Module
    _traces: nn.ModuleDict  # the one used last comes first, since `report` reads the first

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        super().__init__()
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(module)[name] for name in tables}, _module=module, _traces=nn.ModuleDict())
        del vars(self)["training"]  # there is one flag, the module's
        self._settings = settings
        self._variants: list[tuple[Hashable, Variant]] = []
        self._refused: set[Hashable] = set()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiler would save activations in its own way
            return torch.compiler.disable(self._forward)(*args, **kwargs)
        return self._forward(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._module(*args, **kwargs)
        try:
            call = Call.of(self._module, args, kwargs)
            variant = self._variant_for(call)
        except CometError as error:
            warnings.warn(f"This call runs without compression: {error}", CometWarning, stacklevel=2)
            variant = None
        if variant is None:
            return self._module(*args, **kwargs)
        self._bring_forward(variant)
        return variant.run(call.tensors)

    def _key(self, call: Call) -> Hashable:
        module = self._module
        weights = tuple((name, w.shape, w.dtype, w.device, w.requires_grad) for name, w in module.named_parameters())
        return call.key(), weights, plain_attributes(module), tuple(map(type, module.modules()))

    def _variant_for(self, call: Call) -> Variant | None:
        key = self._key(call)
        for known, variant in self._variants:
            if known == key and variant.admits(call.tensors):
                return variant
        attempt = key, tuple(x.shape for x in call.tensors)
        if attempt in self._refused:
            return None
        if len(self._variants) + len(self._refused) >= MOST_TRACES:
            raise CometError(
                f"the module has been traced {MOST_TRACES} times. Keep its modes and input sizes steadier."
            )
        self._refused.add(attempt)
        variant = self._trace(call)
        self._refused.remove(attempt)
        return variant

    def _trace(self, call: Call) -> Variant:
        key = self._key(call)
        # The batch is free, and so are the lengths of token sequences. Other sizes are once they have changed.
        free = {(k, 0) for k, x in enumerate(call.tensors) if call.has_batch(x)}
        free |= {(k, 1) for k, x in enumerate(call.tensors) if x.dim() == 2 and not x.is_floating_point()}
        for known, earlier in self._variants:
            if known == key:
                free |= earlier.sizes.differences(call.tensors) | set(earlier.sizes.axes)
        variant = make_variant(self._module, call, free, self._settings, f"trace{len(self._variants)}")
        if self._variants and (optimizer := manager_of(self._variants[0][1].network).optimizer) is not None:
            manager_of(variant.network).attach(optimizer, variant.network.tensors)
        self._variants.append((key, variant))
        self._traces[variant.name] = variant.network
        return variant

    def _bring_forward(self, variant: Variant) -> None:
        # The oldest trace was there when `exact` began, and this one may not have been.
        manager_of(variant.network).exact = manager_of(self._variants[0][1].network).exact
        for name in [name for name in self._traces if name != variant.name]:
            self._traces[name] = self._traces.pop(name)

    def train(self, mode: bool = True) -> "Wrapped":
        self._module.train(mode)
        return self

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """The traces come last. They hold no tensors, but `exact`, `attach` and `report` look for them here."""
        yield from super().named_modules(memo, prefix, remove_duplicate)
        for name, network in self._traces.items():
            yield f"{prefix}._traces.{name}".lstrip("."), network

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self._module.state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        if hasattr(state, "_metadata"):
            state._metadata[prefix[:-1]][_STATE_KEY] = manager_of(self).state()
        return state

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: Any, *args: Any) -> None:  # type: ignore[override]
        if _STATE_KEY in metadata:
            manager_of(self).restore(metadata[_STATE_KEY])
        self._module._load_from_state_dict(state, prefix, metadata, *args)

    def __getattr__(self, name: str) -> Any:
        """The module's own attributes and methods, such as `config`."""
        if name.startswith("__") or "_module" not in vars(self):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def __repr__(self) -> str:
        return f"wrap({self._module!r})"
