"""How a stored tensor is used: the evidence for its role, and for how to initialise it."""

import dataclasses
import enum

import onnx_ir as ir

from comet_graph.ir.queries import LAYOUT, array_of, data_values, is_float, is_uniform, reads_elements

LINEAR = frozenset({"Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "Einsum"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
NORMS = frozenset(
    {"BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"}
)
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Concat"})
_DECODING = frozenset({"Slice", "Split", "Concat", "Exp", "Sigmoid", "Softmax"})
_STATISTICS = frozenset({"ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "LpNormalization"})
# Every input of these is an operand. Other operators have one, followed by settings such as bounds and scales.
_MANY_OPERANDS = LINEAR | RECURRENT | NORMS | _ARITHMETIC | {"PRelu", "Where", "Max", "Min", "Attention", "GridSample"}


class Kind(enum.Enum):
    WEIGHT = "weight"
    BIAS = "bias"
    SCALE = "scale"
    SLOPE = "slope"
    EMBEDDING = "embedding"
    MEAN = "running mean"
    VARIANCE = "running variance"
    OPERAND = "operand"  # of plain arithmetic on an activation


class Stage(enum.IntEnum):
    """What an activation has been through lately. Where two meet, the greater counts."""

    INPUT = 0  # no layer yet
    DECODED = 1  # a layer's output, since cut up, joined or squashed
    FEATURES = 2
    NORMALISED = 3


@dataclasses.dataclass(frozen=True)
class Use:
    """Where a stored tensor, or something computed from it, meets an activation or enters a layer."""

    node: ir.Node
    index: int
    kind: Kind
    direct: bool  # only rearranged on the way


def is_operand(node: ir.Node, index: int) -> bool:
    scattered = node.op_type.startswith("Scatter") and index == 2
    return reads_elements(node, index) and (index == 0 or scattered or node.op_type in _MANY_OPERANDS)


def _kind(node: ir.Node, index: int) -> Kind:
    op_type = node.op_type
    if op_type in ("MatMul", "Einsum") or (op_type == "Gemm" and index < 2):
        return Kind.WEIGHT
    if op_type == "DeformConv":
        return {1: Kind.WEIGHT, 3: Kind.BIAS}.get(index, Kind.OPERAND)
    if op_type in LINEAR:
        return {1: Kind.WEIGHT, 2: Kind.BIAS}.get(index, Kind.OPERAND)
    if op_type in RECURRENT:
        return {1: Kind.WEIGHT, 2: Kind.WEIGHT, 3: Kind.BIAS, 7: Kind.BIAS}.get(index, Kind.OPERAND)
    if op_type in NORMS:
        return {1: Kind.SCALE, 2: Kind.BIAS, 3: Kind.MEAN, 4: Kind.VARIANCE}.get(index, Kind.OPERAND)
    if op_type == "PRelu" and index == 1:
        return Kind.SLOPE
    return Kind.EMBEDDING if op_type == "Gather" and index == 0 else Kind.OPERAND


class WeightUses:
    """Needs every value's dtype, so trace the graph first."""

    def __init__(self, graph: ir.Graph) -> None:
        self.data = data_values(graph)
        self._stages = dict.fromkeys(graph.inputs, Stage.INPUT)
        for node in graph:
            if node.outputs[0] in self.data:
                self._stages.update(dict.fromkeys(node.outputs, self._stage_after(node)))
        self.gets_gradient = set(filter(is_float, graph.outputs))
        self.feeds_a_layer: set[ir.Value] = set()
        for node in reversed(graph):
            read = [v for index, v in enumerate(node.inputs) if v is not None and reads_elements(node, index)]
            if not self.gets_gradient.isdisjoint(node.outputs) and node.op_type != "StopGradient":
                self.gets_gradient.update(filter(is_float, read))
            if node.op_type in LINEAR | RECURRENT | NORMS or not self.feeds_a_layer.isdisjoint(node.outputs):
                self.feeds_a_layer.update(read)

    def stage_before(self, node: ir.Node) -> Stage:
        return max((self._stages[value] for value in node.inputs if value in self._stages), default=Stage.FEATURES)

    def _stage_after(self, node: ir.Node) -> Stage:
        stage = self.stage_before(node)
        looks_up = node.op_type == "Gather" and node.inputs[0] not in self.data
        if node.op_type in LINEAR | RECURRENT or looks_up:
            return Stage.FEATURES
        if node.op_type in NORMS | _STATISTICS:
            return Stage.NORMALISED
        return min(stage, Stage.DECODED) if node.op_type in _DECODING else stage

    def of(self, stored: ir.Value) -> list[Use]:
        """Empty for a tensor that only serves as a setting."""
        found = []
        pending, seen = [(stored, True)], {stored}
        array = array_of(stored)
        is_filler = array is not None and is_uniform(array)
        while pending:
            value, direct = pending.pop()
            for node, index in value.uses():
                if not is_operand(node, index) or not any(map(is_float, node.outputs)):
                    continue
                kind = _kind(node, index)
                if node.outputs[0] in self.data or kind not in (Kind.OPERAND, Kind.EMBEDDING):
                    found.append(Use(node, index, kind, direct))
                    continue
                if is_filler and (node.op_type == "Where" or node.op_type.startswith("Scatter")):
                    continue  # a mask is being put together
                for output in node.outputs:
                    if output not in seen:
                        seen.add(output)
                        pending.append((output, direct and node.op_type in LAYOUT))
        return found
