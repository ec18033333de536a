"""Sweeps codecs and bounds over a model's real activations."""

import contextlib
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from comet_graph.errors import CometError, CometWarning
from comet_graph.measure.bench import hardware
from comet_graph.measure.study_capture import Activation, capture
from comet_graph.measure.study_codecs import CODECS, is_installed
from comet_graph.measure.workload import Workload, squared_norm

T = TypeVar("T")
_INSTALL = "pip install 'comet-graph[study]'"
_MOST_RUNS, _ENOUGH_SECONDS = 3, 0.05


def choose_codecs(wanted: Sequence[str]) -> list[str]:
    """By default, all that are installed."""
    names = [name for name in CODECS if name in (wanted or CODECS)]
    if missing := " and ".join(name for name in names if not is_installed(name)):
        if wanted:
            raise CometError(f"For {missing}, install the optional packages: {_INSTALL}")
        warnings.warn(f"The study leaves out {missing}. To include them: {_INSTALL}", CometWarning, stacklevel=2)
    return list(filter(is_installed, names))


def study(
    net: nn.Module,
    work: Workload,
    batch: int,
    codecs: Sequence[str],
    bounds: Mapping[str, Sequence[float]],
    tell: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """The results as plain data. `bounds` is by mode: "absolute", or "relative" to each tensor's RMS."""
    tell("Capturing activations")
    activations = capture(net, work, batch)
    settings = [(mode, bound) for mode, values in bounds.items() for bound in sorted(set(values))]
    trials: list[tuple[str, str | None, float | None]] = [
        (name, mode, bound) for mode, bound in settings for name in codecs if CODECS[name].bounded
    ]
    trials += [(name, None, None) for name in codecs if not CODECS[name].bounded]
    rows = []
    for name, mode, bound in trials:
        tell(f"Trying {name}" + f", {mode} bound {bound}" * (mode is not None))
        layers = [_try(name, mode, bound or 0.0, activation) for activation in activations]
        rows.append({"codec": name, "mode": mode, "bound": bound, **_totals(layers), "layers": layers})
    with _one_thread():
        machine = hardware(torch.device("cpu"))
    return {"batch": batch, "data": work.description, "hardware": machine, "results": rows}


def _try(name: str, mode: str | None, bound: float, activation: Activation) -> dict[str, Any]:
    x = activation.value
    if mode == "relative":
        bound *= math.sqrt(squared_norm(x) / x.numel()) or 1.0
    with _one_thread():  # SZ3's and ZFP's packages use one
        warming = CODECS[name](x[:1], bound)  # compiles kernels and loads libraries
        warming.decode(warming.encode(x[:1])[0])
        method = CODECS[name](x, bound)
        (code, size), encode_seconds = _timed(lambda: method.encode(x))
        decoded, decode_seconds = _timed(lambda: method.decode(code))
    error = decoded - x
    return {
        "name": activation.name,
        "shape": list(x.shape),
        "absolute_bound": bound if mode else None,
        "raw_bytes": x.nbytes,
        "bytes": size,
        "ratio": x.nbytes / size,
        "encode_seconds": encode_seconds,
        "decode_seconds": decode_seconds,
        "largest_error": float(error.abs().max()),
        "noise_share": activation.noise_share(error),
    }


def _totals(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    raw, stored, encoding, decoding = (
        sum(layer[key] for layer in layers) for key in ("raw_bytes", "bytes", "encode_seconds", "decode_seconds")
    )
    shares = [layer["noise_share"] for layer in layers if layer["noise_share"] is not None]
    return {
        "ratio": raw / stored,
        "encode_bytes_per_second": raw / encoding,
        "decode_bytes_per_second": raw / decoding,
        "round_trip_bytes_per_second": raw / (encoding + decoding),
        "largest_error": max(layer["largest_error"] for layer in layers),
        "median_noise_share": statistics.median(shares) if shares else None,
        "worst_noise_share": max(shares, default=None),
    }


def _timed(function: Callable[[], T]) -> tuple[T, float]:
    """The fastest of a few runs. A slow function runs once, since chance matters little there."""
    seconds: list[float] = []
    while len(seconds) < _MOST_RUNS and sum(seconds) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
