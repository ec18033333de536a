"""Rewrites the reference part of cli.md from the commands themselves: `python docs/make_cli.py`."""

import inspect
from pathlib import Path

import click

from comet_graph.cli import main, rewrite

PAGE = Path(__file__).with_name("cli.md")
MARKER = "<!-- docs/make_cli.py writes everything below this line. -->"


def flag(option: click.Option) -> str:
    if option.is_flag:
        return ", ".join(option.opts)
    choices = "\\|".join(map(str, option.type.choices)) if isinstance(option.type, click.Choice) else None
    return f"{', '.join(option.opts)} {option.metavar or choices or option.type.name.upper()}"


def section(command: click.Command) -> str:
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    of_rewrite = {(option.name, option.help) for option in rewrite.command.params if isinstance(option, click.Option)}
    shared = [o for o in options if command is not rewrite.command and (o.name, o.help) in of_rewrite]
    rows = [f"| `{flag(o)}` | {(o.help or '').replace('*', '&ast;')} |" for o in options if o not in shared]
    parts = [
        f"## {command.name}",
        f"```\ncomet-graph {command.name} {usage}\n```",
        inspect.cleandoc(command.help or ""),
    ]
    if rows:
        parts.append("\n".join(["| Option | Meaning |", "|---|---|", *rows]))
    if shared:
        parts.append("As for [rewrite](#rewrite): " + ", ".join(f"`{option.opts[-1]}`" for option in shared) + ".")
    return "\n\n".join(parts).replace("\b\n", "")


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return introduction + "\n\n".join([MARKER, *map(section, main.commands.values())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
