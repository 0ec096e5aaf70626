"""Builds safepoint-client, the wheel for agents' images, into the directory that is given as the argument.

`[tool.safepoint.client]` in pyproject.toml names its modules and libraries. The version and the bounds are safepoint's.
"""

import sys
import tomllib
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]


def build_client(directory: Path) -> Path:
    """Build the wheel, and return its path."""
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, client = config["project"], config["tool"]["safepoint"]["client"]
    declared = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    # Reversed, so that a library's first entry wins over the dev extra's pin.
    requirements = {Requirement(each).name: each for each in reversed(declared)}

    def with_bounds(names: list[str]) -> list[str]:
        return [requirements[name] for name in names]

    del project["scripts"], project["entry-points"]
    project["classifiers"].remove("Framework :: Pytest")
    project |= {
        "name": "safepoint-client",
        "description": client["description"],
        "dependencies": with_bounds(client["dependencies"]),
        "optional-dependencies": {
            extra: with_bounds(names) for extra, names in client["optional-dependencies"].items()
        },
    }
    wheel = config["tool"]["hatch"]["build"]["targets"]["wheel"]
    wheel["only-include"] = [f"services/safepoint/{module}" for module in client["modules"]]
    wheel["exclude"] = [f"services/safepoint/{module}" for module in client["exclude"]]
    (path,) = WheelBuilder(str(ROOT), config=config).build(directory=str(directory), versions=["standard"])
    return Path(path)


if __name__ == "__main__":
    print(build_client(Path(sys.argv[1])))
