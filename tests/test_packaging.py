"""A wheel built from the sdist holds every file of the package."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = {"comet_graph": "comet_graph", "passes": "comet_graph/passes", "models": "comet_graph/models"}


def test_nothing_drops_out_of_the_wheel(tmp_path):
    copy = tmp_path / "checkout"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    expected = {
        (target / Path(parent, name).relative_to(copy / folder)).as_posix()
        for folder, target in SOURCES.items()
        for parent, _, names in os.walk(copy / folder)
        for name in names
    }

    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == expected, "list new subpackages and kinds of data file in pyproject.toml"
    assert {"comet_graph/py.typed", "comet_graph/passes/pipeline.py", "comet_graph/models/resnet.py"} <= shipped
