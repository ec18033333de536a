"""A net's layers as the file gives them, in one form whichever version of Caffe wrote it."""

from dataclasses import dataclass, field

from comet_graph.errors import CometError
from comet_graph.importers.caffe import prototxt, schema
from comet_graph.importers.caffe.prototxt import Block
from comet_graph.importers.caffe.schema import Message


@dataclass(eq=False)
class Layer:
    type: str
    spec: Message
    block: Block
    # A fault in the layer's fields waits here until unsupported types have been named. `spec` then has only wiring.
    fault: CometError | None = None

    @property
    def name(self) -> str:
        return self.spec.name or next(iter(self.spec.top), self.type)

    @property
    def place(self) -> str:
        return f"{self.block.place}, layer {self.name!r}"

    def error(self, text: str) -> CometError:
        return CometError(f"{self.place}: {text}")


@dataclass
class Net:
    block: Block
    name: str
    state: Message
    layers: list[Layer]
    faults: list[CometError] = field(default_factory=list)  # outside the layers; they wait likewise


def parse_net(block: Block) -> Net:
    bodies, rest = prototxt.split(block, ("layer", "layers"))
    layers = [_parse_layer(body) for body in bodies]
    faults = []
    try:
        header = prototxt.parse(rest, "net")
    except CometError as fault:
        faults.append(fault)
        try:
            header = prototxt.parse(rest, "net", skip_unknown=True)
        except CometError:
            raise fault from None
    if not layers:
        raise (
            faults[0] if faults else CometError(f"{block.path} has no layers. Give the prototxt that defines the net.")
        )
    if header.input:
        layers.insert(0, _input_layer(header, block))
    return Net(block, header.name or block.path.stem, header.state, layers, faults)


def _parse_layer(block: Block) -> Layer:
    try:
        spec = prototxt.parse(block, block.field)
    except CometError as fault:
        return _wiring_only(block, fault)
    if not spec.HasField("type"):
        raise CometError(f"{block.place}: layer {spec.name!r} has no type. Add one.")
    if block.field == "layers":
        spec = _upgrade(spec)
    return Layer(spec.type, spec, block)


def _wiring_only(block: Block, fault: CometError) -> Layer:
    words = prototxt.outermost_words(block)
    if block.field == "layers" and "layer" in words:
        raise CometError(
            f"{block.place}: this is Caffe's first format, from 2013. Convert it with Caffe's upgrade_net_proto_text."
        )
    if "type" not in words[:-1]:
        raise fault
    try:
        wiring = prototxt.parse(block, "wiring", skip_unknown=True)
    except CometError:
        raise fault from None
    spec = schema.new("layer")
    spec.ParseFromString(wiring.SerializeToString())
    written = words[words.index("type") + 1].strip("'\"")
    return Layer(schema.V1_TYPES.get(written, written), spec, block, fault)


def _upgrade(old: Message) -> Message:
    """V1 layers name their type by an enumeration, and list each property of their parameters separately."""
    spec = schema.new("layer", type=schema.V1_TYPES[schema.choice(old, "type")])
    renamed = {"param": "name", "blobs_lr": "lr_mult", "weight_decay": "decay_mult", "blob_share_mode": "share_mode"}
    for old_name, new_name in renamed.items():
        for index, value in enumerate(getattr(old, old_name)):
            if index == len(spec.param):
                spec.param.add()
            setattr(spec.param[index], new_name, value)
        old.ClearField(old_name)
    old.ClearField("type")
    spec.MergeFromString(old.SerializeToString())
    return spec


def _input_layer(header: Message, block: Block) -> Layer:
    """The Input layer that `input` with `input_dim` or `input_shape` stands for."""
    layer = Layer("Input", schema.new("layer", name="input", top=header.input), block)
    shapes, dims = layer.spec.input_param.shape, header.input_dim
    shapes.extend(header.input_shape)
    rank, left_over = divmod(len(dims), len(header.input))
    if dims and (shapes or left_over or (rank != 4 and len(header.input) > 1)):
        layer.fault = CometError(
            f"{block.path}: {len(header.input)} input(s) have {len(dims)} input_dim and {len(shapes)} input_shape. "
            "Give each input either four input_dim or one input_shape."
        )
    elif dims:
        for start in range(0, len(dims), rank):
            shapes.add(dim=dims[start : start + rank])
    return layer
