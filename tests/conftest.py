import pytest
import torch
from click.testing import CliRunner

from comet_graph.cli import main


@pytest.fixture(autouse=True)
def seeded():
    """The dither follows torch's seed, so without this a test's result would depend on the tests before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def checked_passes(request, monkeypatch):
    """Checks the graph after every pass, in the tests of the compiler and of what it generates."""
    if request.path.parent.name in ("passes", "importers", "export", "runtime", "wrapping"):
        from ir_checks import checking

        from comet_graph.passes import pipeline

        monkeypatch.setattr(pipeline, "run", checking(pipeline.run))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in an empty folder and returns what it printed. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture
def no_curves(monkeypatch):
    """Skips drawing, which takes longer than a tiny run. Returns the real function."""
    from comet_graph.training import curves

    draw = curves.draw
    monkeypatch.setattr(curves, "draw", lambda records, file: None)
    return draw
