"""What the calls of a captured graph do besides returning a value: writes, aliases, draws and changes of mode."""

import inspect
from collections import Counter, defaultdict

import torch
from torch import Tensor, fx

from comet_graph.passes.lower.captured.calls import (
    CASTS,
    ELEMENTWISE,
    RESHAPES,
    example,
    has_usual_layout,
    is_contiguous,
    is_float,
    name_of,
    storage_of,
    tensors_of,
)

Memory = tuple[int, int]  # a storage, and how many private writes it has had

# Calls that draw nothing and read only their arguments, so that they may move or go.
_PURE = frozenset([
    *ELEMENTWISE, *CASTS, *RESHAPES, "mean", "sum", "matmul", "addmm", "linear", "cat", "stack", "getitem", "getattr",
    "permute", "transpose", "t", "movedim", "swapaxes", "expand", "expand_as", "repeat", "repeat_interleave", "narrow",
    "select", "split", "chunk", "unbind", "detach", "size", "numel", "arange", "zeros", "ones", "empty", "full",
    "tensor", "pad", "cumsum", "diff", "tril", "triu", "new_ones", "new_zeros", "new_full", "token_rows",
    "packed_linear",
    "ones_like", "zeros_like", "full_like", "broadcast_to",
])  # fmt: skip
_PRIVATE = frozenset([
    "add_", "sub_", "mul_", "div_", "neg_", "relu", "relu_", "relu6", "leaky_relu", "leaky_relu_", "hardtanh",
    "hardtanh_", "silu", "hardswish", "hardsigmoid", "mish", "elu", "elu_", "selu", "celu", "sigmoid_", "tanh_",
    "dropout",
])  # fmt: skip
_MASKING = ("masked_fill_", "tril_", "triu_", "bitwise_and_", "bitwise_or_", "logical_and_", "logical_or_")
_RESHAPING = frozenset([
    "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "resize_", "resize_as_",
    "set_", "detach_", "requires_grad_",
])  # fmt: skip
_NORMS = ("batch_norm", "instance_norm")
# Fake tensors keep any order of axes through these, but real ones come out contiguous or channels-last.
_REAL_LAYOUTS = {"batch_norm": has_usual_layout, "log_sigmoid": is_contiguous, "logsigmoid": is_contiguous}
_ALWAYS_CONTIGUOUS = ("linear", "addmm", "matmul", "bmm", "layer_norm", "conv1d", "contiguous")
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_HARMLESS = ("_log_api_usage_once", "_assert", "_check", "_assert_async", "_assert_scalar")
# Under these, only PyTorch's own operators are known to work.
_TRANSFORMS = ("_nesting", "dual_level", "inference_mode")


class Effects:
    """Changes the graph, so that the later readers of a privately written value read the write's result.

    A write is private if nothing can tell it from making a new tensor, as with most `relu_` and `out += identity`.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.segment: dict[fx.Node, int] = {}  # changes of mode so far
        self.memory: dict[fx.Node, set[Memory]] = {}
        self.holders: dict[Memory, list[fx.Node]] = defaultdict(list)
        self.writers: dict[Memory, list[fx.Node]] = defaultdict(list)
        self.private: set[fx.Node] = set()
        self.unreliable: set[Memory] = set()  # its examples show only the last of its shapes
        self.misplaced: set[fx.Node] = set()  # the example may not have the strides of a real run
        self.statistics: set[Memory] = set()
        self._renewals: Counter[int] = Counter()
        self._known_writes: Counter[int] = Counter()
        names = [_raw_name(node) for node in graph.nodes]
        self.is_transformed = any(part in name for name in names for part in _TRANSFORMS)
        self.picks_attention = any("sdpa_kernel" in name for name in names)
        self.returned = set(graph.output_node().all_input_nodes)
        self.trains = any(x.grad_fn for node in graph.nodes if node.op.startswith("call") for x in tensors_of(node))
        for node in graph.nodes:
            self._known_writes.update(storage_of(x) for target in _written(node) for x in tensors_of(target))
        segment = 0
        for node in graph.nodes:
            segment += changes_mode(node)
            self.segment[node] = segment
            self._visit(node)
        self.returned = set(graph.output_node().all_input_nodes)

    def is_written(self, node: fx.Node, after: fx.Node | None = None) -> bool:
        """Whether a call changes this value's memory: any call, or one later than `after`."""
        start = -1 if after is None else self.position[after]
        return any(self.position[writer] > start for writer in self.writers_of(node))

    def writers_of(self, node: fx.Node) -> list[fx.Node]:
        return [writer for memory in self.memory.get(node, ()) for writer in self.writers.get(memory, ())]

    def is_reliable(self, node: fx.Node) -> bool:
        return self.unreliable.isdisjoint(self.memory.get(node, ()))

    def is_alias(self, node: fx.Node) -> bool:
        return any(not self.memory[node].isdisjoint(self.memory.get(x, ())) for x in node.all_input_nodes)

    def is_pure(self, node: fx.Node) -> bool:
        """Whether only the flow of data and the modes fix the call's place."""
        if self.is_transformed:
            return False
        if node.op == "get_attr":
            return True
        if node in self.private and name_of(node) in _MASKING:  # it writes to a copy
            return not self.meets_writes(node)
        is_number = isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool)
        is_known = name_of(node) in _PURE or (is_number and not any(map(tensors_of, node.all_input_nodes)))
        return is_known and not _written(node) and not self.meets_writes(node)

    def meets_writes(self, node: fx.Node) -> bool:
        return any(self.is_written(x) or self.shares_statistics(x) for x in node.all_input_nodes)

    def shares_statistics(self, node: fx.Node) -> bool:
        found = self.statistics & self.memory.get(node, set())
        return any(sum(len(holder.users) for holder in self.holders[memory]) > 1 for memory in found)

    def _visit(self, node: fx.Node) -> None:
        written = _written(node)
        if written and self._is_private(node, written[0]):
            self.private.add(node)
            for holder in self.holders[next(iter(self.memory[written[0]]))]:
                holder.replace_all_uses_with(node, lambda user: self.position[user] > self.position[node])
            self._renewals[storage_of(example(node))] += 1
            written = []
        elif not name_of(node):
            written = [x for x in node.all_input_nodes if any(map(self._has_hidden_write, tensors_of(x)))]
        self.memory[node] = {(storage_of(x), self._renewals[storage_of(x)]) for x in tensors_of(node)}
        for memory in self.memory[node]:
            self.holders[memory].append(node)
        for memory in {memory for x in written for memory in self.memory[x]}:
            self.writers[memory].append(node)
            if name_of(node) in _RESHAPING or "out" in node.kwargs or not name_of(node):
                self.unreliable.add(memory)
        if self._is_misplaced(node):
            self.misplaced.add(node)
        if name_of(node) in _NORMS:
            given = [*node.args[1:3], node.kwargs.get("running_mean"), node.kwargs.get("running_var")]
            self.statistics.update(memory for x in given if isinstance(x, fx.Node) for memory in self.memory[x])

    def _is_misplaced(self, node: fx.Node) -> bool:
        if name_of(node) in _ALWAYS_CONTIGUOUS:
            return False
        if name_of(node) in _REAL_LAYOUTS and not all(map(_REAL_LAYOUTS[name_of(node)], tensors_of(node))):
            return True
        return bool(tensors_of(node)) and not self.misplaced.isdisjoint(node.all_input_nodes)

    def _has_hidden_write(self, tensor: Tensor) -> bool:
        return not tensor.is_inference() and tensor._version > self._known_writes[storage_of(tensor)]

    def _is_private(self, node: fx.Node, target: fx.Node) -> bool:
        x = example(target)
        is_mask = name_of(node) in _MASKING and not x.requires_grad
        if (
            not (is_mask or (name_of(node) in _PRIVATE and is_float(x)))
            or "out" in node.kwargs
            or example(node) is not x
        ):
            return False
        memory = next(iter(self.memory[target]))
        holders = self.holders[memory]
        if memory in self.writers or target in self.misplaced or not all(map(name_of, holders)):
            return False
        if self.trains and not (
            x.requires_grad or is_mask
        ):  # no kernel would take its place, so it would only gain a copy
            return False
        for holder in holders:
            is_read_later = any(self.position[user] > self.position[node] for user in holder.users)
            if self.segment[holder] != self.segment[node] or (is_read_later and example(holder) is not x):
                return False
            is_alike = all(y.requires_grad == x.requires_grad for y in tensors_of(holder))
            if not is_alike or not all(map(_hides_nothing, holder.users)):
                return False
        return True


def changes_mode(node: fx.Node) -> bool:
    """A call that isn't one of PyTorch's operators and returns no tensor is there for the state that it sets."""
    if not node.op.startswith("call") or _raw_name(node) in _HARMLESS:
        return False
    if _raw_name(node) in _MODES:
        return True
    touches_tensors = any(map(tensors_of, (node, *node.all_input_nodes)))
    is_number = isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size)
    return not touches_tensors and not is_number and getattr(node.target, "__module__", "") != "_operator"


def _hides_nothing(user: fx.Node) -> bool:
    """An unknown call may have kept its argument, or returned it under another name."""
    return user.op == "output" or bool(name_of(user))


def _raw_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _written(node: fx.Node) -> list[fx.Node]:
    """The arguments that one of PyTorch's own calls changes."""
    name, given = name_of(node), [*node.args, *node.kwargs.values()]
    targets: list = []
    if not name or not given:
        return []
    if node.kwargs.get("out") is not None:
        targets = [node.kwargs["out"]]
    elif name.endswith("_") or _argument(node, "inplace"):
        targets = given[:1]
    elif name.startswith("embedding") and _argument(node, "max_norm") is not None:
        targets = [_argument(node, "weight")]
    elif "norm" in name and name not in _NORMS and ("batch" in name or "instance" in name):
        targets = [x for x in given if isinstance(x, fx.Node) and any(y.dim() == 1 for y in tensors_of(x))]
    elif "fake_quant" in name:
        targets = given[1:]
    found: list[fx.Node] = []
    fx.node.map_arg(targets, found.append)
    return [x for x in found if tensors_of(x)]


def _argument(node: fx.Node, keyword: str) -> object:
    if keyword in node.kwargs or not inspect.isfunction(node.target):
        return node.kwargs.get(keyword)
    code = node.target.__code__
    return dict(zip(code.co_varnames[: code.co_argcount], node.args, strict=False)).get(keyword)
