"""Which layers a phase includes, and how their blobs connect. Each write to a blob becomes a value of its own."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from comet_graph.errors import CometError, CometWarning
from comet_graph.importers.caffe import schema
from comet_graph.importers.caffe.net import Layer, Net
from comet_graph.importers.caffe.prototxt import suggest
from comet_graph.importers.caffe.schema import Message


@dataclass(eq=False)
class Write:
    blob: str
    layer: Layer
    index: int  # among the layer's tops
    name: str  # in the graph
    readers: list[Layer] = field(default_factory=list)


@dataclass
class Wiring:
    layers: list[Layer]
    bottoms: dict[Layer, list[Write]] = field(default_factory=dict)
    tops: dict[Layer, list[Write]] = field(default_factory=dict)
    last: dict[str, Write] = field(default_factory=dict)

    def needed(self, outputs: Iterable[Write]) -> set[Write]:
        needed = set(outputs)
        for layer in reversed(self.layers):
            if not needed.isdisjoint(self.tops[layer]):
                needed.update(self.bottoms[layer])
        return needed


def state_for(phase: str, *overrides: Message) -> Message:
    state = schema.new("state", phase=phase)
    for override in overrides:
        state.MergeFrom(override)
    return state


def testing_state(*overrides: Message) -> Message:
    return state_for("TEST", *overrides, schema.new("state", phase="TEST"))


def included(net: Net, state: Message) -> list[Layer]:
    return [layer for layer in net.layers if _is_included(layer, state)]


def connect(net: Net, state: Message, outputs: Sequence[str], fall_back: bool) -> Wiring:
    """Wire the net in `state` or, if that is incomplete or lacks `outputs`, in the first usual state that works."""
    first_error = None
    for candidate in _candidates(state) if fall_back else [state]:
        try:
            wiring = _wire(net, included(net, candidate))
            _check_outputs(net, wiring, outputs)
        except CometError as error:
            first_error = first_error or error
            continue
        if first_error:
            stages = "".join(f", stage {stage!r}" for stage in candidate.stage)
            warnings.warn(
                f"Using the net's {schema.choice(candidate, 'phase')} phase{stages}, because: {first_error}",
                CometWarning,
                stacklevel=2,
            )
        return wiring
    assert first_error is not None
    raise first_error


def _candidates(state: Message) -> Iterator[Message]:
    yield state
    yield testing_state(state)
    if not state.stage:
        yield schema.new("state", phase="TRAIN", level=state.level, stage=["train"])
        yield schema.new("state", phase="TEST", level=state.level, stage=["deploy"])


def _is_included(layer: Layer, state: Message) -> bool:
    if layer.spec.include and layer.spec.exclude:
        raise layer.error("it has both include and exclude rules. Keep one kind.")
    if layer.spec.include:
        return any(_meets(state, rule) for rule in layer.spec.include)
    return not any(_meets(state, rule) for rule in layer.spec.exclude)


def _meets(state: Message, rule: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _wire(net: Net, layers: list[Layer]) -> Wiring:
    if not layers:
        raise CometError(f"{net.block.path}: the include and exclude rules leave no layer. {_CHOOSE_A_STATE}")
    wiring = Wiring(layers)
    for layer in layers:
        for blob in layer.spec.bottom:
            if blob not in wiring.last:
                raise _missing_bottom(net, wiring, layer, blob)
            wiring.last[blob].readers.append(layer)
        wiring.bottoms[layer] = [wiring.last[blob] for blob in layer.spec.bottom]
        wiring.tops[layer] = [_write(wiring, layer, index, blob) for index, blob in enumerate(layer.spec.top)]
    _name_writes(wiring)
    return wiring


def _write(wiring: Wiring, layer: Layer, index: int, blob: str) -> Write:
    if not blob:
        raise layer.error("a top has an empty name. Name it.")
    earlier = wiring.last.get(blob)
    if earlier and (earlier.layer is layer or blob not in layer.spec.bottom):
        raise layer.error(f"its top {blob!r} is already written by layer {earlier.layer.name!r}. Rename one of them.")
    wiring.last[blob] = Write(blob, layer, index, f"{blob}@{layer.name}")
    return wiring.last[blob]


def _name_writes(wiring: Wiring) -> None:
    """A blob's name goes to its last write, except that an input keeps its own."""
    holders = dict(wiring.last)
    for layer in wiring.layers:
        if not layer.spec.bottom:
            holders.update({write.blob: write for write in wiring.tops[layer]})
    for blob, write in holders.items():
        write.name = blob


_CHOOSE_A_STATE = 'Choose a stage or level with `state { stage: "..." }` in the net or `train_state` in a solver.'


def _missing_bottom(net: Net, wiring: Wiring, layer: Layer, blob: str) -> CometError:
    writers = [other for other in net.layers if blob in other.spec.top and blob not in other.spec.bottom]
    active = set(wiring.layers)
    for writer in writers:
        if writer in active:
            return layer.error(
                f"its bottom {blob!r} is only written later, by layer {writer.name!r} at line {writer.block.line}. "
                "Move that layer up or, if the layers form a cycle, break it."
            )
    if writers:
        return layer.error(
            f"its bottom {blob!r} comes from layer {writers[0].name!r}, which a rule leaves out. {_CHOOSE_A_STATE}"
        )
    fix = suggest(blob, wiring.last) or " Correct the name, or declare it in an Input layer."
    return layer.error(f"no layer before it writes its bottom {blob!r}.{fix}")


def _check_outputs(net: Net, wiring: Wiring, outputs: Sequence[str]) -> None:
    for name in outputs:
        if name not in wiring.last:
            fix = suggest(name, wiring.last) or f" Its last blobs are {list(wiring.last)[-5:]}."
            raise CometError(f"{net.block.path} has no blob {name!r} to use as an output.{fix}")
