"""Print the lowest versions that pyproject.toml declares, as constraints for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in (*project["dependencies"], *sum(project["optional-dependencies"].values(), [])):  # noqa: RUF017
    if bounded := re.match(r"([\w-]+)(?:\[.*\])?>=([\w.]+)", requirement):
        print(f"{bounded[1]}=={bounded[2]}")
