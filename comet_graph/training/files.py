"""Writing a file so that a crash or a full disk never leaves half of it."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `file` once it is safely on disk."""
    # A folder, since writers make temporary files of their own. Its fixed name lets us clear up after a crash.
    staging = file.with_name(f".partial-{file.name}")
    partial = staging / file.name
    try:
        staging.mkdir(exist_ok=True)
        yield partial
        partial.chmod(staging.stat().st_mode & 0o666)  # safetensors would leave it private to its owner
        with partial.open("r+b") as stream:
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
