"""Everything that needs a GPU, from a bare checkout with no downloads.

    python benchmarks/gpu.py [--only SECTION]... [--out FILE] [--data PHOTO_FOLDER] [--batch N]

Runs the tests marked `gpu`, times the codec beside a copy, measures `wrap` on the jobs of gpu_jobs.py, and three
rewritten files beside plain PyTorch, checkpointing and torch.compile.
Each result is printed, and added to --out as a line of JSON, as soon as it is known.
With --dry-run, the same steps run at toy sizes on the CPU, which checks this script and no more.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]  # so that nothing needs installing

import gpu_jobs  # noqa: E402
from gpu_codec import time_codec  # noqa: E402
from gpu_training import JOBS, find_largest_batch, measure_beside_compile, measure_training  # noqa: E402
from gpu_wrap import measure_wrap  # noqa: E402

from comet_graph.codec import backends, reference  # noqa: E402
from comet_graph.measure.bench import hardware  # noqa: E402


class Session(argparse.Namespace):
    """The options, the device, and where results go."""

    section: str
    device: torch.device
    half: torch.dtype

    def record(self, **result: Any) -> None:
        setting = {"section": self.section, "hardware": hardware(self.device), "torch": torch.__version__}
        self.out.parent.mkdir(parents=True, exist_ok=True)
        with self.out.open("a", encoding="utf-8") as file:
            print(json.dumps(setting | {"dry_run": self.dry_run} | result), file=file)


def run_tests(session: Session) -> None:
    # Only these files are collected, since others need packages that a bare machine may lack.
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [file for file in files if re.search(r"mark\.gpu|import .*\bdevice\b", file.read_text(encoding="utf-8"))]
    options = ["--collect-only", "-qq"] if session.dry_run else ["-q", "-rsf"]
    status = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", *options, *files], cwd=ROOT).returncode
    session.record(passed=status == 0)
    if status:
        sys.exit("Tests failed, so don't rely on the figures.")


SECTIONS = {
    "tests": run_tests,
    "codec": time_codec,
    **{f"wrap-{name}": functools.partial(measure_wrap, name) for name in gpu_jobs.JOBS},
    **{name: functools.partial(measure_training, name) for name in JOBS},
    "largest-batch": find_largest_batch,
    **{f"{name}-compile": functools.partial(measure_beside_compile, name) for name in JOBS},
}


def choose_device(session: Session) -> None:
    if session.dry_run:
        session.device, session.half = torch.device("cpu"), torch.bfloat16
        print("DRY RUN on the CPU. The tests are only listed, and the figures mean nothing.")
        return
    session.device = torch.device("cuda", 0)
    session.half = torch.bfloat16 if torch.cuda.get_device_capability(0)[0] >= 8 else torch.float16
    if backends.backend_for(torch.empty(0, device=session.device)) is reference:
        sys.exit("The CUDA kernels didn't load. The warning above says what to install.")


def passes_apart(section: str, session: Session) -> bool:
    """After a fault in a kernel, a process can't use the GPU again. So each section has its own."""
    given = {"--out": session.out, "--data": session.data, "--batch": session.batch}
    words = [f"{flag}={value}" for flag, value in given.items() if value] + ["--dry-run"] * session.dry_run
    return subprocess.run([sys.executable, __file__, "--only", section, *words]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=SECTIONS, help="repeatable; default: all, in this order")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.jsonl"), help="default: %(default)s")
    parser.add_argument("--data", type=Path, help="a folder of photographs, for the networks that take them")
    parser.add_argument("--batch", type=int, help="of rewritten files; default: what fits in half of the GPU")
    parser.add_argument("--dry-run", action="store_true")
    session = parser.parse_args(namespace=Session())
    if not session.dry_run and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. To check this script without one, add --dry-run.")

    sections = session.only or list(SECTIONS)
    if len(sections) > 1:
        if failed := [section for section in sections if not passes_apart(section, session)]:
            sys.exit(f"These sections failed: {', '.join(failed)}.")
        return
    session.section, started = sections[0], time.monotonic()
    choose_device(session)
    print(f"== {session.section}: {hardware(session.device)}, torch {torch.__version__}", flush=True)
    SECTIONS[session.section](session)
    print(f"\n{session.section} took {time.monotonic() - started:.0f} s.\n", flush=True)


if __name__ == "__main__":
    main()
