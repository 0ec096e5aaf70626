"""Text from customers and agents reaches a terminal or a CSV file only with its control codes escaped."""

import csv
import io
import json
import subprocess
import sys

import pytest
from rich.table import Table
from rich.text import Text
from typer.testing import CliRunner

from safepoint import Evidence, NotFound
from safepoint.cli import main
from safepoint.cli.output import EscapingConsole, print_json
from safepoint.core.control_codes import escape_csv_cell
from tests.console.harness import command, review_of

CODES = [*map(chr, [*range(1, 10), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A)])]
TEXT = f"a{''.join(CODES)}z"


def _raw_codes(printed):
    return sorted(set(printed) & set(CODES))


def test_json_parses_to_the_same_value(capsys):
    value = {TEXT: [f"\0\n{TEXT}", "\\\x9b", "é😀"]}
    print_json(value)
    printed = capsys.readouterr().out
    assert (json.loads(printed), _raw_codes(printed), "é😀" in printed) == (value, [], True)


def test_a_terminal_gets_its_styles_and_none_of_the_texts_codes():
    terminal = EscapingConsole(file=io.StringIO(), force_terminal=True, color_system="standard", width=1000)
    table = Table(TEXT)
    table.add_row(TEXT)
    terminal.print(TEXT, Text(TEXT, style="bold"), table)
    printed = terminal.file.getvalue()
    assert "\x1b[1ma\\x01" in printed
    assert _raw_codes(printed.replace("\x1b[1m", "").replace("\x1b[0m", "")) == []


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        *((text, f"'{text}") for text in ("=1", " +1", "@a", '"-1', "\uff1d1")),
        ("\t=1\r\n", "\\t=1\\r\\n"),
        ("a;-1", "a;'-1"),
        ("a-1@b é", "a-1@b é"),
    ],
)
def test_no_cell_starts_a_formula(text, safe):
    assert escape_csv_cell(text) == safe


@pytest.mark.parametrize("error", [NotFound(TEXT), RuntimeError(TEXT)])
def test_an_error_is_escaped_whoever_raised_it(error, monkeypatch, capsys):
    def fails(**_):
        raise error

    monkeypatch.setattr(main, "app", fails)
    with pytest.raises(SystemExit, match="1"):
        main.main()
    printed = capsys.readouterr().err
    assert ("a\\x01" in printed, _raw_codes(printed)) == (True, [])


@pytest.mark.parametrize("arguments", [[f"--{TEXT}"], [TEXT], ["runs", "list", TEXT], ["audit", "--format", TEXT]])
def test_a_usage_error_is_escaped(arguments):
    done = CliRunner().invoke(main.app, arguments, env={"NO_COLOR": "1"})
    assert (done.exit_code, _raw_codes(done.output)) == (2, [])


LOGGING = r"""
import logging, sys
from safepoint.pipeline.runtime.logs import configure_logging, log

text = "case\x1b]0;title\x07\x7f\x9b\u202e"
if sys.argv[1] != "not set up":
    sys.stderr.isatty = lambda: sys.argv[1] == "terminal"
    configure_logging("worker")
    logging.getLogger("a.library").warning("saw %s", text)
log.warning("run_failed", run=text, runs=[text])
"""


@pytest.mark.parametrize("mode", ["terminal", "pipe", "not set up"])
def test_log_lines_are_escaped(mode):
    logged = subprocess.run([sys.executable, "-c", LOGGING, mode], capture_output=True, text=True, timeout=120).stderr
    assert "run_failed" in logged
    assert set(_raw_codes(logged)) <= {"\x1b"}  # The renderer has colours of its own.
    assert "\x1b]" not in logged
    if mode == "pipe":
        assert json.loads(logged.splitlines()[-1])["run"] == "case\x1b]0;title\x07\x7f\x9b\u202e"


async def test_no_command_prints_a_stored_control_code(sp, settings, pipeline):
    async with sp.run(TEXT, customer=TEXT) as run:
        run.state[TEXT] = TEXT
        await run.effect(TEXT, lambda idempotency_key: TEXT)
        await run.propose(TEXT, TEXT, confidence=0.5, evidence=[Evidence(source=TEXT, excerpt=TEXT)])
    review = await review_of(sp, TEXT, "proposal")
    for arguments in (
        ["runs", "list"],
        ["runs", "show", TEXT],
        ["runs", "history", TEXT],
        ["reviews", "list"],
        ["reviews", "assess", review, TEXT, "--reviewer", TEXT],
        ["audit"],
    ):
        for options in ([], ["--json"]):
            done = await command(settings, *arguments, *options)
            assert (done.exit_code, _raw_codes(done.output)) == (0, []), arguments
    assert {json.loads(line)["run"] for line in done.stdout.splitlines()} == {TEXT}
    rows = list(csv.DictReader(io.StringIO((await command(settings, "audit", "--format", "csv")).stdout)))
    assert {row["run"] for row in rows} == {TEXT.encode("unicode_escape").decode()}
