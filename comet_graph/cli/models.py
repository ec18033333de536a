"""`comet-graph models`."""

import click


@click.command("models")
def command() -> None:
    """List the built-in networks, which work wherever a model file does."""
    from comet_graph.models import NETWORKS

    rows = [("name", "input", "classes", "")]
    for name, network in NETWORKS.items():
        rows.append((name, "x".join(map(str, network.input_shape)), str(network.classes), network.description))
    name_width, shape_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, shape, classes, description in rows:
        click.echo(f"{name:<{name_width}}  {shape:<{shape_width}}  {classes:>7}  {description}".rstrip())
