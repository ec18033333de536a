"""Rewrites the tables of operators.md from the operators themselves: `python docs/make_operators.py`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from comet_graph.passes.lower.onnx import layout_rules, rules
from comet_graph.runtime.kernels import KERNELS
from comet_graph.runtime.kernels.base import Kernel
from comet_graph.runtime.operators.registry import OPERATORS, Operator

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- docs/make_operators.py writes everything below this line. -->"
LOWERED = {*rules.RULES, *layout_rules.RULES, "Attention", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "Split"}


def keeps(operator: Operator) -> str:
    return operator.keeps.value + (" (a view)" if operator.view else "")


def label(name: str, operator: Operator) -> str:
    qualified = f"{operator.domain}::{name}" if operator.domain else name
    return f"**{qualified}**" if name in LOWERED else qualified


def reads(kernel: type[Kernel]) -> str:
    parts = {
        "inputs": kernel.reads is not Kernel.reads,
        "output": kernel.reads_output,
        "exact masks or offsets": kernel.mask_bits is not Kernel.mask_bits,
    }
    return ", ".join(part for part, is_read in parts.items() if is_read) or "no activation"


def table(heading: str, columns: str, entries: Iterable[tuple[str, str]]) -> list[str]:
    """Has one row for all the names that share a description."""
    groups = defaultdict(list)
    for description, name in entries:
        groups[description].append(name)
    rows = [f"| {description} | {', '.join(names)} |" for description, names in sorted(groups.items())]
    return ["", f"## {heading}", "", f"| {columns} |", "|---|---|", *rows]


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    # BatchNormalizationTraining is a form of BatchNormalization, not an ONNX operator.
    names = sorted(OPERATORS.keys() - {"BatchNormalizationTraining"}, key=str.lower)
    operators = [(keeps(OPERATORS[name]), label(name, OPERATORS[name])) for name in names]
    lines = [
        MARKER,
        *table(f"All {len(names)} operators", "When generic, backward keeps | Operators", operators),
        *table("Kernels", "Backward reads | Kernels", [(reads(KERNELS[name]), name) for name in sorted(KERNELS)]),
    ]
    return introduction + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
