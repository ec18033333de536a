"""Options that several commands share. Each arrives under the name of `comet_graph.rewrite`'s keyword."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import comet_graph
from comet_graph.errors import CometError
from comet_graph.sizes import parse_size

if TYPE_CHECKING:
    from comet_graph.runtime.network import Network

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
POSITIVE = click.IntRange(min=1)


def combine(*decorators: Decorator) -> Decorator:
    """One decorator that declares the options in the order given."""

    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _shapes(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        words = [word.strip() for word in sizes.split(",")]
        if not name or not all(word.isdecimal() and int(word) > 0 for word in words):
            raise click.BadParameter(f"{text!r} should be an input's name and its sizes, such as data=2,3,224,224")
        shapes[name] = tuple(map(int, words))
    return shapes


def _bounds(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    bounds = {}
    for text in texts:
        pattern, _, number = text.rpartition("=")
        try:
            bound = float(number)
        except ValueError:
            bound = math.nan
        if not pattern or not 0 <= bound < math.inf:
            raise click.BadParameter(f"{text!r} should be a pattern of edges and a bound, such as '*layer1*=0.01'")
        bounds[pattern] = bound
    return bounds


def _budget(ctx: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    if text is None:
        return None
    from comet_graph.settings import Settings

    try:
        return Settings(memory_budget=text).memory_budget
    except CometError as error:
        raise click.BadParameter(str(error)) from error


def _size(ctx: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except CometError as error:
        raise click.BadParameter(str(error)) from error


import_options = combine(
    click.option("--weights", type=EXISTING_FILE, help="A .caffemodel for a .prototxt."),
    click.option("--solver", type=EXISTING_FILE, help="A Caffe solver file, whose settings `train` then follows."),
    click.option(
        "--input-shape",
        "input_shapes",
        metavar="NAME=SIZES",
        multiple=True,
        callback=_shapes,
        help="An input's shape, batch first, where the file leaves it open: data=2,3,224,224. Repeatable.",
    ),
    click.option(
        "--output",
        "outputs",
        metavar="NAME",
        multiple=True,
        help="Return this value instead of the file's outputs, and drop what it doesn't need. Repeatable.",
    ),
    click.option("--reinit", is_flag=True, help="Start from freshly initialised weights."),
    click.option("--classes", type=POSITIVE, metavar="N", help="Replace the classifier with a new one of N classes."),
    click.option("--freeze", metavar="GLOB", multiple=True, help="Don't train the matching weights. Repeatable."),
    click.option("--unfreeze", metavar="GLOB", multiple=True, help="Train the matching tensors after all. Repeatable."),
)

policy_options = combine(
    click.option(
        "--policy",
        type=click.Choice(["noise", "comet", "fixed", "lossless"]),
        help="How error bounds are chosen. Default: noise.",
    ),
    click.option(
        "--error-bound",
        "error_bounds",
        metavar="GLOB=VALUE",
        multiple=True,
        callback=_bounds,
        help="A fixed absolute bound for the matching edges: '*layer1*=0.01'. 0 keeps them exact. Repeatable.",
    ),
    click.option(
        "--noise-share",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SHARE",
        help="For policy noise: the squared gradient error allowed, as a share of the variance between batches. "
        "Default: 0.03.",
    ),
    click.option(
        "--momentum-share",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SHARE",
        help="For policy comet: the gradient error allowed, as a share of the mean momentum. Default: 0.01.",
    ),
    click.option(
        "--update-interval",
        type=POSITIVE,
        metavar="STEPS",
        help="For policy comet: the longest time between updates of the bounds. Default: 1000.",
    ),
)

batch_option = click.option("--batch", type=POSITIVE, metavar="N", help="The batch size to plan for.")
budget_option = click.option(
    "--memory-budget",
    metavar="SIZE",
    callback=_budget,
    help="Save only as much as it takes for a step's peak to fit, such as 2GiB. "
    "'min' gives the smallest peak that spills nothing.",
)
device_memory_option = click.option(
    "--device-memory",
    metavar="SIZE",
    callback=_size,
    help="All the memory that the job may use, such as 16GiB: weights, gradients and optimizer state included.",
)
model_options = combine(import_options, policy_options, batch_option, budget_option)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Only the options that the user typed, so that the library's defaults are the only ones."""
    return {name: value for name, value in options.items() if value}


def open_model(source: str, **options: Any) -> Network:
    """The module for a MODEL_OR_FOLDER argument. A folder keeps its settings, apart from those given."""
    options = given(options)
    if Path(source).is_dir() and not options:
        return comet_graph.load(source)
    return comet_graph.rewrite(source, **options)
