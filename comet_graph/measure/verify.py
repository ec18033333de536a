"""Runs every check on an exported folder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from comet_graph.errors import CometError
from comet_graph.export.folder import GRAPH
from comet_graph.measure.check_compression import check_compression
from comet_graph.measure.check_outputs import check_exact_gradients, check_outputs, is_always_random
from comet_graph.measure.workload import Workload
from comet_graph.runtime.network import Network, manager_of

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
            failures.append(f"{len(failed)} {kind}{'s' * (len(failed) > 1)} failed, first {failed[0]!r}.")
    return {
        "folder": str(folder),
        "passed": not failures,
        "failures": failures,
        "skipped": skipped,
        "batch": batch,
        "policy": manager_of(net).policy.name,
        "noise_target": manager_of(net).policy.noise_share,
        "device": str(device),
        "data": work.description,
        **{key: [asdict(check) | {"passed": check.passed} for check in found] for key, found in checks.items()},
    }
