"""Tables and paragraphs for a terminal. They are plain text, so a model's names are never taken as markup."""

import os
import shutil
import textwrap
from collections.abc import Collection, Sequence

from comet_graph.errors import printable

_GAP = "  "
_LOG_WIDTH = 120


def terminal_width() -> int:
    """Output that is piped to a pager still ends up on the terminal that shows stderr."""
    try:
        fallback = os.get_terminal_size(2).columns or _LOG_WIDTH
    except OSError:
        fallback = _LOG_WIDTH
    return max(shutil.get_terminal_size((fallback, 0)).columns, 40)


def paragraph(text: str, indent: int = 0, hanging: int = 0) -> list[str]:
    """Wraps at spaces only, so that a long name can still be copied."""
    return textwrap.wrap(
        printable(text),
        min(terminal_width(), _LOG_WIDTH),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """Aligns columns, to the right except for those in `left`.

    Nothing is ever cut short: if the terminal is too narrow, each row's first cell gets a line of its own.
    """
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = [
        [cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)] for row in cells
    ]
    if len(_GAP.join(padded[0])) <= terminal_width():
        lines = [[_GAP.join(row).rstrip()] for row in padded]
    else:
        lines = [[row[0].rstrip(), _GAP.join(["", *row[1:]]).rstrip()] for row in padded]
    rule = "-" * min(max(len(line) for row in lines for line in row), terminal_width())
    return [*lines[0], rule, *(line for row in lines[1:] for line in row)]


def times(larger: float | None, smaller: float | None, digits: int = 1) -> str:
    return f"{larger / smaller:.{digits}f}x" if larger and smaller else "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
