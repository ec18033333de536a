"""Read an ONNX file that may be damaged or hostile."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from comet_graph.errors import CometError, faults_reported, root_cause
from comet_graph.importers.onnx.functions import inline_functions
from comet_graph.importers.onnx.structure import check_limits, check_structure, walk
from comet_graph.importers.onnx.tensors import load_tensors
from comet_graph.ir.origin import mark_as_onnx_file, refusals_naming

MAX_FILE_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in external data
LFS_POINTER = b"version https://git-lfs"
_TEXT_OR_MESSAGE = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)


def read_onnx(path: Path) -> ir.Model:
    """A sorted graph without local functions, whose tensors are all in memory."""
    with refusals_naming(str(path)), faults_reported("the ONNX reader"):
        proto = _parse(path)
        check_limits(max(len(proto.graph.node), len(proto.functions)), 0)
        _mend_text(proto)
        _use_short_domain(proto)
        check_structure(proto)
        proto = inline_functions(proto)
        # Shapes are worked out afresh: the recorded ones are stale as soon as the batch changes.
        del proto.graph.value_info[:]
        model = _deserialize(proto)
        load_tensors(model, path)
        model.graph.sort()
        mark_as_onnx_file(model)
        return model


def _parse(path: Path) -> onnx.ModelProto:
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise CometError(
                f"the file has {size / 2**30:.1f} GiB and the limit is 2 GiB. "
                "Save it with onnx.save(..., save_as_external_data=True)."
            )
        data = path.read_bytes()
    except OSError as error:
        raise CometError(f"the file cannot be read: {error.strerror}.") from error
    _refuse_stand_ins(data)
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        raise CometError(
            f"the file ({size:,} bytes) is truncated, damaged or not ONNX. Download or export it again."
        ) from error
    if not proto.HasField("graph") or not proto.opset_import:
        missing = "opset version" if proto.HasField("graph") else "graph"
        raise CometError(f"the file has no {missing}, so it is truncated or not ONNX. Download or export it again.")
    return proto


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise CometError(
            f"the graph is malformed ({root_cause(error)}). Check it with onnx.checker, or export it again."
        ) from error


def _refuse_stand_ins(data: bytes) -> None:
    """What a failed download or checkout leaves in the model's place."""
    if not data:
        raise CometError("the file is empty. Download or export it again.")
    if data.startswith(LFS_POINTER):
        raise CometError("this is a Git LFS pointer, not the model. Run `git lfs pull` in its repository.")
    if data[:256].lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CometError("this is a web page, not a model. Download the raw file.")
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise CometError("this is an archive, not an ONNX file. Unpack it, or export the model with torch.onnx.export.")


def _mend_text(message: Message) -> None:
    """protobuf hands back bytes for a string that is not UTF-8, such as a path in an old exporter's comment."""
    if isinstance(message, onnx.TensorProto):  # listing all its fields would copy its data
        fields = [(name, getattr(message, name)) for name in ("name", "doc_string", "external_data", "metadata_props")]
    else:
        kept = [(field, value) for field, value in message.ListFields() if field.type in _TEXT_OR_MESSAGE]
        fields = [(field.name, value) for field, value in kept]
    for name, value in fields:
        if isinstance(value, bytes):
            setattr(message, name, value.decode(errors="replace"))
        elif isinstance(value, Message):
            _mend_text(value)
        elif not isinstance(value, str):
            for index, item in enumerate(value):
                if isinstance(item, bytes):
                    value[index] = item.decode(errors="replace")
                elif isinstance(item, Message):
                    _mend_text(item)


def _use_short_domain(proto: onnx.ModelProto) -> None:
    """The standard operators' domain has two spellings."""
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    for node, _ in walk(proto.graph.node):
        if node.domain == "ai.onnx":
            node.domain = ""
