"""Rewrites the reference part of cli.md from the commands themselves: `python docs/make_cli.py`."""

import inspect
from collections import defaultdict
from pathlib import Path

import click

from comet_graph.cli import main

PAGE = Path(__file__).with_name("cli.md")
MARKER = "<!-- docs/make_cli.py writes everything below this line. -->"


def flag(option: click.Option) -> str:
    if option.is_flag:
        return ", ".join(option.opts)
    choices = "\\|".join(map(str, option.type.choices)) if isinstance(option.type, click.Choice) else None
    return f"{', '.join(option.opts)} {option.metavar or choices or option.type.name.upper()}"


def section(command: click.Command, described: dict[tuple[str | None, str | None], str]) -> str:
    """`described` has the command under which each option was first explained, and gains this one's."""
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    rows, shared = [], defaultdict(list)
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            first = described.setdefault((option.name, option.help), str(command.name))
            if first == command.name:
                rows.append(f"| `{flag(option)}` | {(option.help or '').replace('*', '&ast;')} |")
            else:
                shared[first].append(f"`{option.opts[-1]}`")
    parts = [f"## {command.name}", f"    comet-graph {command.name} {usage}", inspect.cleandoc(command.help or "")]
    if rows:
        parts.append("\n".join(["| Option | Meaning |", "|---|---|", *rows]))
    parts += [f"As for [{name}](#{name}): {', '.join(flags)}." for name, flags in shared.items()]
    return "\n\n".join(parts).replace("\b\n", "")


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    described: dict[tuple[str | None, str | None], str] = {}
    return introduction + "\n\n".join([MARKER, *(section(c, described) for c in main.commands.values())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
