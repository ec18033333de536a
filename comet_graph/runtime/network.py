"""The base class of generated models."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from comet_graph import migrations
from comet_graph.errors import CometError
from comet_graph.runtime.bounds.manager import Manager, Pass
from comet_graph.runtime.parts import Part, parts_in, restore_from_metadata, with_compression_state
from comet_graph.runtime.running_statistics import AllBatchNorms
from comet_graph.runtime.spec import Budget, Constant, Edge, Input, Policy
from comet_graph.runtime.steps.audited import AuditedGraph
from comet_graph.runtime.steps.saved import SavedValues
from comet_graph.runtime.steps.tape import Tape

_ALL_EXACT = {"*": 0.0}  # as a budget's plan allows for, and a stored model that states no bounds
_PICKLE_VERSION = 2
_GRAPHS: "weakref.WeakKeyDictionary[Network, dict[bool, AuditedGraph]]" = weakref.WeakKeyDictionary()  # by mode


class Network(nn.Module):
    """A subclass fills in the tables below and `compute`."""

    inputs: ClassVar[Sequence[Input]]
    output_names: ClassVar[Sequence[str]]
    # By name: "parameter", "frozen", "buffer", "constant", or "host" for a constant that stays on the CPU.
    weight_roles: ClassVar[Mapping[str, str]]
    constants: ClassVar[Mapping[str, Constant]]
    edges: ClassVar[Mapping[str, Edge]]
    policy: ClassVar[Policy]
    error_bounds: ClassVar[Mapping[str, float]] = _ALL_EXACT  # for what generic operators save
    budget: ClassVar[Budget | None] = None
    fixed_batch: ClassVar[tuple[int, str] | None] = None  # the only batch size that works, and why

    def __init_subclass__(cls) -> None:
        migrations.supply_old_names()  # a pickle has to find its model's class before anything inside it

    def __init__(self, weights: Mapping[str, Tensor] | Path) -> None:
        """Takes the tensors as they are, so an `nn.Parameter` among them is shared, not copied."""
        super().__init__()
        self._comet = Manager(self.edges, self.policy)
        self._places: dict[str, tuple[tuple[str, ...], str]] = {}  # each tensor's path of submodules and its own name
        self._on_host: dict[str, Tensor] = {}
        tensors = read_weights(weights) if isinstance(weights, Path) else weights
        if missing := [name for name in self.weight_roles if name not in tensors]:
            place = weights if isinstance(weights, Path) else "The set of weights"
            raise CometError(f"{place} lacks {', '.join(map(repr, missing[:5]))}. Use the weights of this model.")
        keys = _state_keys(name for name, role in self.weight_roles.items() if role not in ("constant", "host"))
        for name, role in self.weight_roles.items():
            self._register(name, role, tensors[name], keys.get(name))
        for name, constant in self.constants.items():
            tensor = torch.tensor(constant.values, dtype=constant.dtype, device="cpu")
            self._register(name, "host" if constant.host else "constant", tensor)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs)

    def compute(self, tape: Tape, w: Mapping[str, Tensor], *inputs: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Any:
        if torch.compiler.is_compiling():  # a compiler would save activations in its own way
            return torch.compiler.disable(self._forward)(*inputs)
        return self._forward(*inputs)

    def _forward(self, *inputs: Tensor) -> Any:
        batch = self._check(inputs)
        saved = SavedValues(Pass(self._comet, batch), self.error_bounds if self.budget is None else _ALL_EXACT)
        tape = Tape(self.edges, saved, self.training, self.budget, batch)
        steered = self.training and "_batch_norms" in self.__dict__
        with self._batch_norms.updating() if steered else contextlib.nullcontext():
            results = _audited_graph(self).run(self._results, tape, (*inputs, *self.tensors().values()))
        saved.finish(lambda: (*inputs, *self.buffers()))
        if not any(x.dim() in (4, 5) and not x.is_contiguous() for x in inputs):
            # Regions work in channels-last, but a caller who passed plain tensors may want to `view` the result.
            results = tuple(y.contiguous() for y in results)
        return results if len(results) > 1 else results[0]

    def _results(self, tape: Tape, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
        count = len(self.inputs)
        weights = dict(zip((*self._on_host, *self._places), arguments[count:], strict=True))
        result = self.compute(tape, weights, *arguments[:count])
        return result if isinstance(result, tuple) else (result,)

    def _comet_part(self) -> Part:
        return Part(self._comet, self.tensors)

    def tensors(self) -> dict[str, Tensor]:
        """Looked up on every call, since `to`, pruning and functional calls replace tensors."""
        found = dict(self._on_host)
        for name, (path, leaf) in self._places.items():
            owner: Any = self
            for part in path:
                owner = owner._modules[part]
            table = owner._parameters if leaf in owner._parameters else owner._buffers
            found[name] = table[leaf] if leaf in table else getattr(owner, leaf)
        return found

    def get_submodule(self, target: str) -> nn.Module:
        """Not through attributes, since a file may call a layer `policy` or `inputs`."""
        owner: Any = self
        for part in target.split("."):
            owner = None if owner is None else owner._modules.get(part)
        return super().get_submodule(target) if owner is None else owner

    @cached_property
    def _batch_norms(self) -> AllBatchNorms:
        return AllBatchNorms()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Ends with the stand-in for the BatchNorms. It is no child, so tools that swap layers leave it alone."""
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if "buffer" in self.weight_roles.values():
            yield from self._batch_norms.named_modules(memo, f"{prefix}{'.' * bool(prefix)}_batch_norms")

    def _register(self, name: str, role: str, tensor: Tensor, key: str | None = None) -> None:
        """Fills nn.Module's tables directly, because a file's names may be those of its attributes."""
        if role == "host":
            self._on_host[name] = tensor
            return
        if key is None:
            key = f"_constant{len(self._places)}"
            while key in self.weight_roles:
                key += "_"
        parts = key.split(".")
        owner: Any = self
        for part in parts[:-1]:
            owner = owner._modules.setdefault(part, nn.Module())
        if role in ("parameter", "frozen"):
            is_shared = isinstance(tensor, nn.Parameter)
            owner._parameters[parts[-1]] = tensor if is_shared else nn.Parameter(tensor, role == "parameter")
        else:
            owner._buffers[parts[-1]] = tensor
        if role == "constant":
            owner._non_persistent_buffers_set.add(parts[-1])
        self._places[name] = (tuple(parts[:-1]), parts[-1])

    def _check(self, inputs: Sequence[Any]) -> int:
        """Refuses inputs that the graph wasn't made for, and returns the batch size."""
        if len(inputs) != len(self.inputs):
            raise CometError(f"The model takes {list(self.input_names)} by position, but got {len(inputs)} inputs.")
        batch = None
        for spec, x in zip(self.inputs, inputs, strict=True):
            if not isinstance(x, Tensor):
                raise CometError(f"Input {spec.name!r} must be a torch.Tensor, not {type(x).__name__}.")
            if spec.shape is None:
                continue
            if x.dim() != len(spec.shape) or any(
                n != m for n, m in zip(spec.shape, x.shape, strict=True) if type(n) is int
            ):
                raise CometError(self._shape_complaint(spec, x))
            if batch is None and "batch" in spec.shape:
                batch = x.shape[spec.shape.index("batch")]
        if batch is None:
            return self.fixed_batch[0] if self.fixed_batch else 1
        return batch

    def _shape_complaint(self, spec: Input, x: Tensor) -> str:
        wanted = ", ".join(map(str, spec.shape or ()))
        found = f"Input {spec.name!r} has shape {list(x.shape)}, but the model takes [{wanted}]."
        if self.fixed_batch and x.shape[:1] != self.fixed_batch[:1]:
            size, reason = self.fixed_batch
            return f"{found} It only works at batch size {size}: {reason}"
        return f"{found} Resize the input, or rewrite the model with --input-shape."

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return with_compression_state(super().state_dict(*args, **kwargs), self._comet, args, kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, metadata = args[:3]
        for key in [key for key in state if key.startswith(prefix) and key.endswith(".num_batches_tracked")]:
            if key.removeprefix(prefix) not in self._places:  # ONNX has no such counter
                del state[key]
        restore_from_metadata(self._comet, metadata)
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_batch_norms", None)  # made again on demand
        return state | {"_comet": self._comet.state(), "_pickle_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "_pickle_version" in state else migrations.network_state(state)
        if (version := state.pop("_pickle_version", _PICKLE_VERSION)) > _PICKLE_VERSION:
            raise CometError(
                f"This pickled model has version {version}, and we read up to {_PICKLE_VERSION}. Upgrade comet-graph."
            )
        manager = Manager(self.edges, self.policy)
        manager.restore(state["_comet"])
        super().__setstate__(state | {"_comet": manager})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({list(self.input_names)} -> {list(self.output_names)}, policy={self.policy.name!r})"
        )


def _audited_graph(net: Network) -> AuditedGraph:
    graphs = _GRAPHS.setdefault(net, {})
    if net.training not in graphs:
        written = [name for name, role in net.weight_roles.items() if role == "buffer"]
        names = (*net.input_names, *net._on_host, *net._places)
        graphs[net.training] = AuditedGraph("train" if net.training else "eval", names, net.input_names, written)
    return graphs[net.training]


def _state_keys(names: Iterable[str]) -> dict[str, str]:
    """A key can't have an empty part, so that becomes "_", and more are added if another weight has that name."""
    keys = {name: ".".join(part or "_" for part in name.split(".")) for name in names}
    taken = {name for name, key in keys.items() if key == name}
    for name, key in keys.items():
        while key != name and key in taken:
            key += "_"
        taken.add(key)
        keys[name] = key
    return keys


def networks_in(net: nn.Module) -> list[Network]:
    """Looks inside wrappers such as DistributedDataParallel."""
    found = [module for module in net.modules() if isinstance(module, Network)] if isinstance(net, nn.Module) else []
    if not found:
        raise CometError(f"This {type(net).__name__} holds no model from comet_graph.rewrite or load.")
    return found


def manager_of(net: nn.Module) -> Manager:
    return next(iter(parts_in(net).values())).manager


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        # Copies, so that the module neither maps the file nor depends on it staying there.
        return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise CometError(f"Can't read {path}: {error}. Restore it, or run `comet-graph rewrite` again.") from error
