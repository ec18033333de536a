"""Read an ONNX file that may be damaged or hostile."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from comet_graph.errors import CometError
from comet_graph.importers.onnx_functions import inline_functions
from comet_graph.importers.onnx_structure import check_structure, walk
from comet_graph.importers.onnx_tensors import load_tensors
from comet_graph.passes.origin import refusals_naming

MAX_FILE_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in external data
LFS_POINTER = b"version https://git-lfs"


def read_onnx(path: Path) -> ir.Model:
    """A sorted graph without local functions, whose tensors are all in memory."""
    with refusals_naming(str(path)):
        proto = _parse(path)
        _use_short_domain(proto)
        check_structure(proto)
        proto = inline_functions(proto)
        # Shapes are worked out afresh: the recorded ones are stale as soon as the batch changes.
        del proto.graph.value_info[:]
        model = ir.serde.deserialize_model(proto)
        load_tensors(model, path)
        model.graph.sort()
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


def _use_short_domain(proto: onnx.ModelProto) -> None:
    """The standard operators' domain has two spellings."""
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    for node, _ in walk(proto.graph.node):
        if node.domain == "ai.onnx":
            node.domain = ""
