"""Calls a function in a fresh Python process, since an allocator's settings are fixed when a process starts."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from comet_graph.errors import CometError

T = TypeVar("T")


def call_in_child(environment: Mapping[str, str], function: Callable[..., T], *arguments: Any) -> T:
    """The function and its arguments must pickle. The child uses as many threads as this process."""
    with tempfile.TemporaryDirectory(prefix="comet-graph-") as scratch:
        request, answer = Path(scratch, "request"), Path(scratch, "answer")
        torch.save((torch.get_num_threads(), function, arguments), request)
        search_path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, request, answer],
            env={**os.environ, **search_path, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else "it was killed"
            raise CometError(f"The measuring process failed: {reason}. If memory ran out, lower --batch.")
        result: T | CometError = torch.load(answer, weights_only=False)
    if isinstance(result, CometError):
        raise result
    return result


def _serve(request: str, answer: str) -> None:
    threads, function, arguments = torch.load(request, weights_only=False)
    torch.set_num_threads(threads)
    try:
        result = function(*arguments)
    except CometError as error:
        result = CometError(str(error))
    torch.save(result, answer)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
