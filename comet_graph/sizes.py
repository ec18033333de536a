"""Memory sizes as people write them."""

import re

from comet_graph.errors import CometError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b|i)?|b|bytes)?", re.IGNORECASE)


def parse_size(size: str | int | float) -> int:
    """Bytes. `GB` counts in thousands; `GiB` and a bare `g` count in 1024s, as Docker and Slurm do."""
    match = _SIZE.fullmatch(f"{size:f}" if isinstance(size, float) else str(size).strip())
    count = 0.0
    if match:
        number, prefix, suffix = match.groups()
        base = 1000 if (suffix or "").lower() == "b" else 1024
        count = float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if not 1 <= count < 2**63:
        raise CometError(f"{size!r} is not a memory size. Write one such as 2GiB, 2 GB, 1.5g or 800MiB.")
    return int(count)


def format_size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count:.0f} B"
