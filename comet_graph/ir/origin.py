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
_MADE_UP_NAME = re.compile(r"\d+(_\d+)*|onnx::.*|/.*|_?(val|v)_\d+(_\d+)*")


def set_source(model: ir.Model, name: str) -> None:
    model.metadata_props[_SOURCE] = name.encode(errors="replace").decode()


def source(model: ir.Model) -> str:
    return model.metadata_props.get(_SOURCE, "the model")


@contextlib.contextmanager
def refusals_naming(name: str) -> Iterator[None]:
    """Put the file's name on every refusal. A file can be malformed in more ways than we check for,
    so whatever the libraries underneath raise becomes a refusal as well, with its cause attached."""
    try:
        yield
    except CometError as error:
        if not str(error).startswith(name):
            error.args = (f"{name}: {error}",)
        raise
    except Warning:  # the user has turned warnings into errors
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CometError(
            f"{name}: the graph is malformed ({type(cause).__name__}: {first_line(cause)}). "
            "Check it with onnx.checker, or export it again."
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(". ")


def mark_as_onnx_file(model: ir.Model) -> None:
    """An ONNX file that we once wrote is, when it is read again, a file like any other."""
    model.meta[_ONNX_FILE] = True


def is_ours(model: ir.Model) -> bool:
    """Built-in networks and Caffe nets arrive with their shapes, roles and starting weights settled."""
    return (model.producer_name or "").startswith("comet-graph") and _ONNX_FILE not in model.meta


def is_from_pytorch(model: ir.Model) -> bool:
    return model.producer_name == "pytorch"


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
