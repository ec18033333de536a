"""Runs every check on an exported folder, and lays out what they found."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from comet_graph.errors import CometError
from comet_graph.export.folder import GRAPH, WEIGHTS
from comet_graph.measure.check_compression import CHECKED_STEPS, HARMFUL_SHARE, NOTICEABLE, SURPRISE, check_compression
from comet_graph.measure.check_outputs import check_exact_gradients, check_outputs, is_always_random
from comet_graph.measure.workload import Workload
from comet_graph.reports.text import counted, paragraph, table
from comet_graph.runtime.network import Network, manager_of

Results = Mapping[str, Any]
_KINDS = {"outputs": "output", "exact_gradients": "uncompressed gradient", "edges": "edge", "weights": "weight"}


def verify(net: Network, folder: Path, work: Workload, batch: int, device: torch.device) -> dict[str, Any]:
    """`net` is the folder's module. Its bounds and running statistics move; nothing is written."""
    net.to(device)
    first = work.batch(batch).to(device)
    checks: dict[str, Sequence[Any]] = dict.fromkeys(_KINDS, ())
    skipped, failures = [], []
    # TF32, a GPU's default for convolutions, rounds more coarsely than the differences looked for.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if is_always_random(net):
            skipped.append("Outputs weren't compared, because the graph draws random numbers even in eval().")
        else:
            try:
                checks["outputs"] = check_outputs(net, folder / GRAPH, first)
            except CometError as error:
                failures.append(str(error))
        if any(weight.requires_grad for weight in net.parameters()):
            checks["exact_gradients"] = [check_exact_gradients(net, first)]
            checks["edges"], checks["weights"] = check_compression(net, work, batch, device)
        else:
            skipped.append("Gradients weren't checked, because no weight trains.")
    for key, kind in _KINDS.items():
        if failed := [check.name for check in checks[key] if not check.passed]:
            failures.append(f"{counted(len(failed), kind)} failed, first {failed[0]!r}.")
    return {
        "folder": str(folder),
        "passed": not failures,
        "failures": failures,
        "skipped": skipped,
        "batch": batch,
        "policy": manager_of(net).policy.name,
        "device": str(device),
        "data": work.description,
        **{key: [asdict(check) | {"passed": check.passed} for check in found] for key, found in checks.items()},
    }


def verify_lines(results: Results) -> list[str]:
    head = f"{results['folder']}: policy {results['policy']}, batch {results['batch']} of {results['data']}"
    if results["data"] == "random inputs":
        head += ". These are synthetic; give --data for ratios and noise that mean something."
    sections = [paragraph(head), _edges(results["edges"]), _weights(results["weights"]), _verdict(results)]
    return [line for section in sections if section for line in ("", *section)][1:]


def _mark(check: Results) -> str:
    return "ok" if check["passed"] else "FAIL"


def _edges(edges: Sequence[Results]) -> list[str]:
    rows = [
        (
            edge["name"],
            f"{edge['bound']:.3g} {edge['relative_to'][:3]}",
            f"{edge['largest_error']:.3g}",
            f"{edge['share_of_bound']:.1%}",
            f"{edge['ratio']:.1f}x" if edge["ratio"] else "-",
            _mark(edge) + f" ({edge['wrong_zeros']} zeros)" * bool(edge["wrong_zeros"]),
        )
        for edge in edges
    ]
    note = (
        "Each element is held to its own bound: relative bounds vary by slice or channel, and may be wider where "
        "a ReLU is closed."
    )
    return [*table(("edge", "bound", "largest error", "of bound", "ratio", ""), rows), *paragraph(note)] if rows else []


def _weights(weights: Sequence[Results]) -> list[str]:
    rows = [
        (
            weight["name"],
            *(f"{weight[key]:.2%}" for key in ("predicted", "predicted_with_upstream", "measured")),
            f"{weight['noise_share']:.2g}",
            "high" if weight["passed"] and not weight["as_predicted"] else _mark(weight),
        )
        for weight in weights
    ]
    note = (
        f"Gradient error as a share of the exact gradient's norm, over {CHECKED_STEPS} steps. +upstream adds all the "
        "error that norms and smooth operators pass back, which only the first layer gets in full. Noise is squared "
        f"error over variance between batches. An error past both {SURPRISE} times +upstream and {NOTICEABLE:.0%} is "
        f"high, and fails if its noise passes {HARMFUL_SHARE}; a tighter --error-bound near that layer lowers it."
    )
    return (
        [*table(("weight", "predicted", "+upstream", "measured", "noise", ""), rows), *paragraph(note)] if rows else []
    )


def _verdict(results: Results) -> list[str]:
    sentences = [_compared(f"Output {check['name']} against onnxruntime", check) for check in results["outputs"]]
    if not all(check["passed"] for check in results["outputs"]):
        sentences.append(f"onnxruntime ran {GRAPH}. If {WEIGHTS} was replaced since, the two hold different weights.")
    sentences += [_compared("Exact gradients against plain PyTorch", check) for check in results["exact_gradients"]]
    edges, shares = results["edges"], [weight["noise_share"] for weight in results["weights"]]
    if shares:
        within = f"Edges within their bounds: {sum(edge['passed'] for edge in edges)} of {len(edges)}"
        sentences.append(within if edges else "No edge is compressed")
        sentences.append(f"Noise share: median weight {statistics.median(shares):.2g}, worst {max(shares):.2g}")
    if results["data"] == "random inputs" and not all(weight["passed"] for weight in results["weights"]):
        sentences.append("Random inputs may be far from what the model expects, so repeat with --data.")
    sentences += results["skipped"]
    sentences.append("All checks passed." if results["passed"] else f"FAILED: {' '.join(results['failures'])}")
    return [line for sentence in sentences for line in paragraph(sentence, hanging=2)]


def _compared(label: str, check: Results) -> str:
    return f"{label}: off by {check['difference']:.1e}, limit {check['tolerance']:.1g}, {_mark(check)}"
