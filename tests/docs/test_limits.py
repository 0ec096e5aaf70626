"""Each figure in docs/reference/limits.md before `<!-- NAME -->` or `<!-- module.NAME -->` is that constant."""

import re
from importlib import import_module
from pathlib import Path

from safepoint.core import limits

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "services"
UNITS = {"": 1, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "s": 1, "hour": 3600, "hours": 3600, "years": 365 * 86_400}
FIGURES = re.findall(r"([\d,]+) (\w*) ?<!-- (?:(\w+)\.)?(\w+) -->", (ROOT / "docs/reference/limits.md").read_text())
NOT_MET_BY_USERS = {"SNAPSHOT_AFTER_BYTES_MIN", "OPEN_SESSIONS", "LARGE_RECORD_BYTES", "SOURCES_LISTED_MAX"}


def test_each_figure_is_its_constant():
    sources = {file: file.read_text() for file in SOURCE.glob("safepoint/**/*.py")}
    for number, unit, module, name in FIGURES:
        files = [file for file, text in sources.items() if f"\n{name} = " in text and module in ("", file.stem)]
        assert len(files) == 1, f"{name} is defined in {files}"
        owner = import_module(".".join(files[0].relative_to(SOURCE).with_suffix("").parts))
        assert int(number.replace(",", "")) * UNITS[unit] == getattr(owner, name), name


def test_every_limit_is_on_the_page():
    assert {name for name in vars(limits) if name.isupper()} - {name for *_, name in FIGURES} == NOT_MET_BY_USERS
