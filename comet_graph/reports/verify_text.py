"""Lays out what `verify` found, with the gradient noise first."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from comet_graph.export.folder import GRAPH, WEIGHTS
from comet_graph.measure.check_compression import CHECKED_STEPS, HARMFUL_SHARE, NOTICEABLE, SURPRISE
from comet_graph.reports.text import paragraph, table

Results = Mapping[str, Any]
_HIGH = 4  # times the target; so few steps measure no more closely


def verify_lines(results: Results) -> list[str]:
    head = f"{results['folder']}: policy {results['policy']}, batch {results['batch']} of {results['data']}"
    if results["data"] == "random inputs":
        head += ". These are synthetic; give --data for ratios and noise that mean something."
    sections = [paragraph(head), _noise(results), _weights(results), _edges(results["edges"]), _verdict(results)]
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


def _noise(results: Results) -> list[str]:
    shares = [weight["noise_share"] for weight in results["weights"]]
    if not (shares and results["edges"]):
        return []
    target = f" The target is {results['noise_target']:.1%}." if results["policy"] == "noise" else ""
    return paragraph(
        f"Gradients always differ from one batch to the next. Compression adds {statistics.median(shares):.1%} to that "
        f"variance for the typical weight, and {max(shares):.1%} for the worst.{target} Training sees this noise share "
        "much as it would see a batch that much smaller."
    )


def _weights(results: Results) -> list[str]:
    high = _HIGH * results["noise_target"]
    rows = [
        (
            weight["name"],
            f"{weight['noise_share']:.1%}",
            *(f"{weight[key]:.2%}" for key in ("measured", "predicted", "predicted_with_upstream")),
            "high"
            if weight["passed"] and (weight["noise_share"] > high or not weight["as_predicted"])
            else _mark(weight),
        )
        for weight in results["weights"]
    ]
    note = (
        f"Over {CHECKED_STEPS} steps. The error is on another scale than the noise share: it is one batch's, over the "
        "norm of that batch's exact gradient, and it averages out over steps. It isn't squared, so a noise share of "
        "3% can be an error of 17%. +upstream adds to the prediction all that norms and smooth operators pass back, "
        f"which only the first layer gets in full. A weight is high if its noise share passes {high:.0%}, or its error "
        f"passes both {SURPRISE} times +upstream and {NOTICEABLE:.0%}. Such an error fails if the noise share passes "
        f"{HARMFUL_SHARE:.0%}. A tighter --error-bound near that layer lowers both."
    )
    head = ("weight", "noise share", "error", "predicted", "+upstream", "")
    return [*table(head, rows), *paragraph(note)] if rows else []


def _verdict(results: Results) -> list[str]:
    sentences = [_compared(f"Output {check['name']} against onnxruntime", check) for check in results["outputs"]]
    if not all(check["passed"] for check in results["outputs"]):
        sentences.append(f"onnxruntime ran {GRAPH}. If {WEIGHTS} was replaced since, the two hold different weights.")
    sentences += [_compared("Exact gradients against plain PyTorch", check) for check in results["exact_gradients"]]
    edges = results["edges"]
    if results["weights"]:
        within = f"Edges within their bounds: {sum(edge['passed'] for edge in edges)} of {len(edges)}"
        sentences.append(within if edges else "No edge is compressed")
    if results["data"] == "random inputs" and not all(weight["passed"] for weight in results["weights"]):
        sentences.append("Random inputs may be far from what the model expects, so repeat with --data.")
    sentences += results["skipped"]
    sentences.append("All checks passed." if results["passed"] else f"FAILED: {' '.join(results['failures'])}")
    return [line for sentence in sentences for line in paragraph(sentence, hanging=2)]


def _compared(label: str, check: Results) -> str:
    return f"{label}: off by {check['difference']:.1e}, limit {check['tolerance']:.1g}, {_mark(check)}"
