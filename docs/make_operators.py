"""Rewrites the tables of operators.md from the operators themselves: `python docs/make_operators.py`."""

import inspect
from pathlib import Path

from comet_graph.passes.lower.onnx import layout_rules, rules
from comet_graph.runtime.kernels import KERNELS
from comet_graph.runtime.kernels.base import Kernel
from comet_graph.runtime.operators.registry import OPERATORS, Operator

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- docs/make_operators.py writes everything below this line. -->"
LOWERED = {name: kernels for name, (kernels, _) in (rules.RULES | layout_rules.RULES).items()} | {
    "Attention": "attention",
    "RotaryEmbedding": "rotary",
    "SoftmaxCrossEntropyLoss": "linear_cross_entropy",
    "Split": "slice",
}


def operator_row(name: str, operator: Operator) -> str:
    kernels = LOWERED.get(name, "")
    label = f"{operator.domain}::{name}" if operator.domain else name
    keeps = operator.keeps.value + (" (a view)" if operator.view else "")
    return f"| {label} | {'region' if kernels else 'generic'} | {kernels} | {keeps} |"


def kernel_row(name: str) -> str:
    kernel = KERNELS[name]
    assert inspect.isclass(kernel)
    parts = {
        "inputs": kernel.reads is not Kernel.reads,
        "output": kernel.reads_output,
        "exact masks or offsets": kernel.mask_bits is not Kernel.mask_bits,
    }
    return f"| {name} | {', '.join(part for part, is_read in parts.items() if is_read) or 'no activation'} |"


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    # BatchNormalizationTraining is a form of BatchNormalization, not an ONNX operator.
    names = sorted(OPERATORS.keys() - {"BatchNormalizationTraining"}, key=str.lower)
    lines = [
        MARKER,
        "",
        "## Kernels",
        "",
        "| Kernel | Backward reads |",
        "|---|---|",
        *map(kernel_row, sorted(KERNELS)),
    ]
    lines += ["", f"## All {len(names)} operators", ""]
    lines += ["| Operator | Tier | Kernel | When generic, backward keeps |", "|---|---|---|---|"]
    lines += [operator_row(name, OPERATORS[name]) for name in names]
    return introduction + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
