"""Where a graph came from: its file, and what its exporter recorded about the original module."""

import contextlib
import re
from collections.abc import Iterator

import onnx_ir as ir

from comet_graph.errors import CometError

_SOURCE = "comet.source"
_ONNX_FILE = "comet.read_from_onnx"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SIGNATURE_LINE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.MULTILINE)
_MADE_UP_NAME = re.compile(r"\d+(_\d+)*|onnx::.*|/.*|_?(val|v)_\d+(_\d+)*|ortshared_.*")


def set_source(model: ir.Model, name: str) -> None:
    model.metadata_props[_SOURCE] = name.encode(errors="replace").decode()


def source(model: ir.Model) -> str:
    return model.metadata_props.get(_SOURCE, "the model")


@contextlib.contextmanager
def refusals_naming(name: str) -> Iterator[None]:
    """Put the model's name on every refusal."""
    try:
        yield
    except CometError as error:
        if vars(error).get("model_name") != name:  # these blocks may nest
            vars(error)["model_name"] = name
            error.args = (f"{name}: {error}",)
        raise


def mark_as_onnx_file(model: ir.Model) -> None:
    """An ONNX file that we once wrote is, when it is read again, a file like any other."""
    model.meta[_ONNX_FILE] = True


def is_ours(model: ir.Model) -> bool:
    """Built-in networks and Caffe nets arrive with their shapes, roles and starting weights settled."""
    return (model.producer_name or "").startswith("comet-graph") and _ONNX_FILE not in model.meta


def is_from_pytorch(model: ir.Model) -> bool:
    return model.producer_name == "pytorch"


def is_from_onnxruntime(model: ir.Model) -> bool:
    """Its transformer optimiser replaces the exporter's name with its own."""
    return (model.producer_name or "").startswith("onnxruntime")


def has_made_up_name(value: ir.Value) -> bool:
    """True for the names that PyTorch's exporters invent, as against names from a state_dict."""
    return bool(_MADE_UP_NAME.fullmatch(value.name or "0"))


def module_tensors(model: ir.Model) -> dict[str, tuple[str, str]]:
    """From the dynamo exporter: each placeholder's (state_dict name, kind). Empty for other exporters."""
    lines = _SIGNATURE_LINE.findall(model.graph.metadata_props.get(_SIGNATURE, ""))
    return {placeholder: (name, kind) for placeholder, kind, name in lines}


def placeholders_read_by(node: ir.Node) -> list[str]:
    """From the dynamo exporter: the arguments of the PyTorch call that this node came from."""
    return re.findall(r"%(\w+)", node.metadata_props.get("pkg.torch.onnx.fx_node", ""))[1:]


def call_site(node: ir.Node) -> str | None:
    """From the TorchScript exporter: '/block/fc_1/Gemm' is the second call of the module at '/block/fc/Gemm'."""
    if not (node.name or "").startswith("/"):
        return None
    return re.sub(r"_\d+/", "/", node.name or "")
