"""Print the oldest versions that pyproject.toml allows, as a requirements file for pip.

It leaves out torch, whose older builds for Linux take gigabytes, and the extras that only developers use.
"""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra, lines in project["optional-dependencies"].items():
    if extra not in ("bench", "dev"):
        requirements += lines
for line in dict.fromkeys(requirements):
    requirement, semicolon, marker = line.partition(";")
    if ">=" in requirement and not requirement.startswith("torch>="):
        print(requirement.replace(">=", "==") + semicolon + marker)
