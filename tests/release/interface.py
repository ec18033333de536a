"""Describes the functions, commands and report fields that the user docs show. Run it to print a release's snapshot."""

import dataclasses
import inspect
import json
import typing

import click

import comet_graph
from comet_graph.cli import main
from comet_graph.runtime.status import EdgeReport, Report

REQUIRED = "required"


def arguments(function):
    """By name: the position if it can be passed by position, the kind, the default and the choices."""
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_literal = typing.get_origin(parameter.annotation) is typing.Literal
        is_required = parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR")
        found[parameter.name] = {
            "position": position if parameter.kind <= parameter.VAR_POSITIONAL else None,
            "kind": parameter.kind.name.lower(),
            "default": REQUIRED if is_required else repr(parameter.default),
            "choices": list(typing.get_args(parameter.annotation)) if is_literal else None,
        }
    return found


def flags(command):
    context, found = click.Context(command), {}
    for position, parameter in enumerate(command.params):
        is_argument = isinstance(parameter, click.Argument)
        default = parameter.to_info_dict()["default"]
        for name in (*parameter.opts, *parameter.secondary_opts):
            found[name] = {
                "position": position if is_argument else None,
                "kind": "flag" if getattr(parameter, "is_flag", False) else "many" if parameter.multiple else "one",
                "default": REQUIRED
                if parameter.required
                else repr(parameter.get_default(context) if default else None),
                "choices": list(parameter.type.choices) if isinstance(parameter.type, click.Choice) else None,
            }
    return found


def describe():
    public = {name: getattr(comet_graph, name) for name in comet_graph.__all__}
    found = {f"comet_graph.{name}": arguments(x) if inspect.isfunction(x) else {} for name, x in public.items()}
    found |= {f"command {name}": flags(command) for name, command in main.commands.items()}
    found |= {
        f"{kind.__name__}.{field.name}": {} for kind in (Report, EdgeReport) for field in dataclasses.fields(kind)
    }
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items()) + "\n}")
