"""Prints pip constraints that hold each dependency in pyproject.toml to the oldest minor version that it allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"]:
    name, major, minor = re.match(r"([\w-]+)>=(\d+)(?:\.(\d+))?", requirement).groups("0")
    print(f"{name}=={major}.{minor}.*")
