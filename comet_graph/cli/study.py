"""`comet-graph study`."""

import json
import math
from pathlib import Path
from typing import Any

import click

from comet_graph.cli.options import POSITIVE, import_options, open_model
from comet_graph.cli.reporting import data_option, json_option, show, show_json, tell

CODEC_NAMES = ("blocks", "lorenzo", "entropy", "sz3", "zfp", "float16", "8-bit", "jpeg", "lossless")
_DEFAULT_BATCH = 8
_DEFAULT_BOUNDS = {"absolute": (0.001, 0.01, 0.1), "relative": (0.03, 0.1, 0.3)}


def _bounds(ctx: click.Context, option: click.Parameter, bounds: tuple[float, ...]) -> tuple[float, ...]:
    if not all(0 < bound < math.inf for bound in bounds):
        raise click.BadParameter("a bound is a finite number above 0, such as 0.01")
    return bounds


def _bound_option(mode: str, meaning: str) -> Any:
    text = f"{meaning} Repeatable. Default, if no bound is given: {', '.join(map(str, _DEFAULT_BOUNDS[mode]))}."
    return click.option(f"--{mode}", type=float, metavar="BOUND", multiple=True, callback=_bounds, help=text)


@click.command("study")
@click.argument("model", metavar="MODEL_OR_FOLDER")
@data_option
@click.option("--batch", type=POSITIVE, metavar="N", help=f"Samples to capture. Default: {_DEFAULT_BATCH}.")
@click.option(
    "--codec",
    "codecs",
    type=click.Choice(CODEC_NAMES),
    multiple=True,
    help="Try only this one. Repeatable. Default: all that are installed.",
)
@_bound_option("absolute", "An absolute error bound to try.")
@_bound_option("relative", "A bound to try, as a multiple of each tensor's RMS.")
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where study.png and study.json go. Default: the model's name with _study added.",
)
@json_option
@import_options
def command(
    model: str,
    data: Path | None,
    batch: int | None,
    codecs: tuple[str, ...],
    absolute: tuple[float, ...],
    relative: tuple[float, ...],
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare codecs and error bounds on a model's real activations.

    Reports ratio, speed, largest error and gradient noise by layer. SZ3 and ZFP need the `study` extra.
    """
    from comet_graph.files import replacing
    from comet_graph.measure.samples import workload_for
    from comet_graph.measure.study import choose_codecs, study
    from comet_graph.measure.study_capture import BATCHES
    from comet_graph.measure.workload import choose_batch
    from comet_graph.reports.study_output import draw, study_lines

    names = choose_codecs(codecs)
    net = open_model(model, **options)
    size = choose_batch(net, batch, _DEFAULT_BATCH)
    work = workload_for(net, data, BATCHES * size)
    if data is None:
        tell("Warning: ratios on random inputs mean little. Give --data.")
    out = out or Path(f"{Path(model).resolve().stem}_study")
    out.mkdir(parents=True, exist_ok=True)
    bounds = {"absolute": absolute, "relative": relative} if absolute or relative else _DEFAULT_BOUNDS
    results = {"model": model} | study(net, work, size, names, bounds, tell)
    if as_json:
        show_json(results)
    else:
        show(study_lines(results))
    with replacing(out / "study.json") as partial:
        partial.write_text(json.dumps(results, indent=1), encoding="utf-8")
    draw(results, out / "study.png")
    tell(f"Wrote {out / 'study.png'}, and every layer's figures to {out / 'study.json'}.")
