"""How long `comet-graph plan` takes on deep residual networks, by their number of nodes.

python benchmarks/planning.py [NODES]...
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner
from onnx import helper, numpy_helper

from comet_graph.cli import main

CHANNELS = 8


def residual_chain(count: int) -> onnx.ModelProto:
    nodes, weights, x = [], [], "input"
    for block in range(count // 4):
        shapes = {"w": (CHANNELS, CHANNELS, 3, 3), **dict.fromkeys(("scale", "bias", "mean", "var"), (CHANNELS,))}
        kernel, *norm = names = [f"{name}{block}" for name in shapes]
        for name, shape in zip(names, shapes.values(), strict=True):
            weights.append(numpy_helper.from_array(np.random.default_rng(block).random(shape, np.float32), name))
        nodes += [
            helper.make_node("Conv", [x, kernel], [f"conv{block}"], pads=[1] * 4),
            helper.make_node("BatchNormalization", [f"conv{block}", *norm], [f"norm{block}"]),
            helper.make_node("Add", [f"norm{block}", x], [f"sum{block}"]),
            helper.make_node("Relu", [f"sum{block}"], [x := f"relu{block}"]),
        ]
    ends = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", CHANNELS, 32, 32]) for n in ("input", x)]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    result = CliRunner().invoke(main, ["plan", *arguments, "--batch", "32", "--json"], catch_exceptions=False)
    if result.exit_code:
        sys.exit(result.output)
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds("fashion_resnet")  # loads the modules
    for count in [int(word) for word in sys.argv[1:]] or [2500, 5000, 10000]:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder) / "chain.onnx")
            onnx.save(residual_chain(count), path)
            budget = f"{count // 10}MiB"  # about a fifth of what plain PyTorch holds
            print(
                f"{count} nodes: {seconds(path):.1f} s, {seconds(path, '--memory-budget', budget):.1f} s with a budget"
            )
