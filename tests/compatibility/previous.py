"""Gets the previous release's code and docs from git's history."""

import shutil
import subprocess
from pathlib import Path

COMMIT = "950e37f"  # 0.1.0
_GIT = ("git", "-C", str(Path(__file__).parents[2]))


def is_in_clone():
    command = (*_GIT, "cat-file", "-e", f"{COMMIT}^{{commit}}")
    return bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 0


def extract(folder):
    archive = subprocess.check_output((*_GIT, "archive", COMMIT, "README.md", "docs", "examples", "services"))
    subprocess.run(("tar", "-x", "-C", folder), input=archive, check=True)
    return folder
