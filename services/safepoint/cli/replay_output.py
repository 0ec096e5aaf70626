"""Prints what a replay found, by conversation. What customers and models wrote is printed as text."""

import itertools
from collections.abc import Iterable, Iterator

from pydantic_core import to_json
from rich import box
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from safepoint.cli.output import cell, console, print_json
from safepoint.core.chat.chat_forms import text_of
from safepoint.core.control_codes import escape_text
from safepoint.core.conversation.readable import readable
from safepoint.core.conversation.transcript import content_of_value
from safepoint.core.state.values import Json
from safepoint.replay import Action, Difference, ReplayReport, RunResult, Tokens, TurnResult

# A model that is called afresh rewords nearly every reply, and that would bury the differences in actions.
_REWORDED_RUNS_SHOWN = 3
_SKIPPED_RUNS_SHOWN = 3  # For each reason.
_SHOWN_CHARS_MAX = 2000  # Of a message or a reply. `--json` has them whole.
_ABSENT = object()
_WITHHELD = (
    "Its turns are withheld, as it has an open review that you have not assessed. "
    "Find it with `safepoint reviews list`, assess it, and replay again."
)


class Printer:
    def __init__(self, *, all_wording: bool) -> None:
        self.withheld: set[str] = set()  # The runs of which only the status may be shown.
        self._all_wording = all_wording

    def print_json(self, report: ReplayReport) -> None:
        data = report.to_json()
        for run in data["runs"]:
            run["withheld"] = run["run"] in self.withheld
            if run["withheld"]:
                run["turns"] = []
        print_json(data)

    def print_text(self, report: ReplayReport) -> None:
        """Print the runs, and then the totals. The differences come last, where a terminal leaves them in sight."""
        runs = report.runs
        reworded = [each for each in runs if each.status == "same"][
            : None if self._all_wording else _REWORDED_RUNS_SHOWN
        ]
        different = [each for each in runs if each.status == "different"]
        for run in (*reworded, *different):
            self._print_run(run)
        for reason, count in report.skip_reasons.items():
            named = list(itertools.islice((each.run for each in runs if each.reason == reason), _SKIPPED_RUNS_SHOWN))
            which = f" ({', '.join(named)}{', …' if count > len(named) else ''})" if named else ""
            _line(f"Skipped {count:,} run(s){which}: {reason}.")
        if more := report.reworded - len(reworded):
            _line(
                f"{more:,} more run(s) differ only in wording.{'' if self._all_wording else ' --wording shows them.'}"
            )
        if more := report.different - len(different):
            _line(f"{more:,} more different run(s) are not shown. Narrow the filter to see them.")
        if Tokens() != report.recorded_tokens + report.new_tokens:
            _line(f"Tokens: {report.recorded_tokens} as recorded, and {report.new_tokens} now.")
        _line(
            f"{report.different:,} different, {report.same:,} same ({report.reworded:,} of them reworded), "
            f"{report.skipped:,} skipped. {report.turns:,} turn(s) were replayed.",
            "bold green" if report.passed else "bold red",
        )

    def _print_run(self, run: RunResult) -> None:
        is_different = run.status == "different"
        labels = "".join(f"  {name}={value}" for name, value in run.labels.items())
        heading = f"{'Different' if is_different else 'Reworded'}: {run.run}{labels}"
        _line(heading, "bold red" if is_different else "bold yellow")
        if run.run in self.withheld:
            _line(f"  {_WITHHELD}")
            console.print()
            return
        for turn in run.turns:
            if turn.differences or (turn.is_reworded and (self._all_wording or not is_different)):
                _print_turn(turn)


def _print_turn(turn: TurnResult) -> None:
    cause = f"event: {turn.event}" if turn.event else f"customer: {_words(turn.message)}"
    console.print(Padding(cell(f"Turn {turn.number}, {cause}"), (0, 0, 0, 2), expand=False))
    for each in turn.differences:
        for line in _difference_lines(each):
            _line(f"  {readable(line, _SHOWN_CHARS_MAX)}", "red")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True)
    table.add_column("", style="dim", no_wrap=True)
    for title in ("Recorded", "Now"):
        table.add_column(title, ratio=1, overflow="fold")
    if turn.recorded_actions or turn.new_actions:
        table.add_row("actions", _actions(turn.recorded_actions), _actions(turn.new_actions))
    table.add_row("reply", *(Text(escape_text(_words(each))) for each in (turn.recorded_reply, turn.new_reply)))
    if Tokens() != turn.recorded_tokens + turn.new_tokens:
        table.add_row("tokens", str(turn.recorded_tokens), str(turn.new_tokens))
    console.print(Padding(table, (0, 0, 1, 2)))


def _difference_lines(difference: Difference) -> Iterator[str]:
    """Say what differs. Of an action that has changed, name only the changed arguments, as it may have dozens."""
    old, new = difference.recorded, difference.new
    if old is None or new is None:
        yield f"! {difference.text}"
        return
    yield f"! changed: {new.kind} {new.name}".rstrip()
    if old.treatment != new.treatment:
        yield f"    {old.treatment} → {new.treatment}"
    for path, before, after in _changes(old.arguments, new.arguments, ""):
        yield f"    {path.removeprefix('.') or 'value'}: {before} → {after}"


def _changes(old: Json, new: Json, path: str) -> Iterator[tuple[str, str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list):
        for index, (before, after) in enumerate(itertools.zip_longest(old, new, fillvalue=_ABSENT)):
            yield from _changes(before, after, f"{path}[{index}]")
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield path, _value(old), _value(new)


def _value(value: Json) -> str:
    return "(absent)" if value is _ABSENT else to_json(value).decode()


def _actions(actions: Iterable[Action]) -> Text:
    """Return a line for each action, cut to its column. The lines above the table have what differs in full."""
    lines = Text("\n", no_wrap=True, overflow="ellipsis")
    return lines.join(map(_action, actions)) or Text("(none)")


def _action(action: Action) -> Text:
    name = action.name if action.kind == "tool" else f"{action.kind} {action.name}".rstrip()
    arguments = "" if action.arguments is None else _value(action.arguments)
    return cell(" ".join(filter(None, (name, action.treatment and f"({action.treatment})", arguments))))


def _words(value: Json) -> str:
    return "(nothing)" if value is None else readable(text_of(content_of_value(value)), _SHOWN_CHARS_MAX)


def _line(text: str, style: str | None = None) -> None:
    console.print(cell(text), style=style, soft_wrap=True)
