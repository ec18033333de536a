"""Opening the files of a Caffe model, and finding those that they name."""

import os
from pathlib import Path

from comet_graph.errors import CometError


def read_bytes(path: Path, limit: int, advice: str) -> bytes:
    try:
        if not path.is_file():
            raise CometError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
        if path.stat().st_size > limit:
            raise CometError(f"{path} is larger than the limit of {limit // 2**20:,} MiB for such a file. {advice}")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise CometError(f"{path} cannot be read ({error}). Check the path and its permissions.") from None
    if not data:
        raise CometError(f"{path} is empty. Download or copy it again.")
    if data.startswith(b"version https://git-lfs"):
        raise CometError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if data[:200].lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CometError(f"{path} is a web page. Download the raw file instead.")
    return data


def find(written: str, named_in: Path) -> Path | None:
    """Caffe reads paths from the folder it is run in, which is usually some way above the file that names them."""
    relative = Path(written.replace("\\", "/"))
    folders = named_in.absolute().parents
    candidates = [*(folder / relative for folder in folders), relative.absolute(), folders[0] / relative.name]
    return next((path for path in candidates if os.path.isfile(path)), None)
