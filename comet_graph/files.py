"""Writing files and folders so that a crash or a full disk never leaves half of one."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `file` once it is safely on disk.

    Files written beside that path, such as an ONNX file's external data, arrive beside `file`, and before it.
    """
    with _staging(file) as staging:
        yield staging / file.name
        for written in sorted(_settled(staging), key=lambda path: path.name == file.name):
            written.replace(file.with_name(written.name))


@contextlib.contextmanager
def replacing_folder(folder: Path, ours: Collection[str]) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder`, and keeps those of its files that aren't in `ours`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _staging(folder) as staging:
        yield staging
        _settled(staging)
        if not folder.exists():
            staging.rename(folder)
            return
        old = folder.rename(folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.old"))
        try:
            staging.rename(folder)
        except BaseException:
            old.rename(folder)
            raise
        for path in old.iterdir():
            if path.name not in ours:
                path.rename(folder / path.name)
        shutil.rmtree(old)


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A folder, since writers make temporary files of their own. Its fixed name lets us clear up after a crash."""
    staging = target.with_name(f".partial-{target.name}")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _settled(staging: Path) -> list[Path]:
    files = list(staging.iterdir())
    for file in files:
        file.chmod(staging.stat().st_mode & 0o666)  # safetensors would leave it private to its owner
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    return files
