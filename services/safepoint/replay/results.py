"""What a replay found: for each turn, for each run, and in all."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from safepoint.core.control_codes import escape_line
from safepoint.core.conversation.results import as_text
from safepoint.core.log.records import Record
from safepoint.core.state.values import Json
from safepoint.replay.actions import Action, Difference

TurnEnding = Literal["answered", "interrupted", "failed", "unfinished"]

# A report keeps this many different runs, and as many skipped and reworded ones. It counts them all.
RUNS_KEPT_MAX = 1000
_RUNS_SHOWN_MAX = 20
_SHOWN_CHARS_MAX = 300

# A run that is skipped for one of these reasons has no turn that a change could affect.
NOT_A_CONVERSATION = "it is not a conversation"
A_FORK = "it is a fork"
NO_TURN_YET = "it has no turn yet"
NO_TURN_ACTED = "none of its turns was answered or did anything"
_NOTHING_TO_CHECK = (NOT_A_CONVERSATION, A_FORK, NO_TURN_YET, NO_TURN_ACTED)


@dataclass(frozen=True, slots=True)
class Tokens:
    input: int = 0
    output: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.input + other.input, self.output + other.output)

    def __str__(self) -> str:
        return f"{self.input:,} in and {self.output:,} out"


def tokens_in(records: Iterable[Record]) -> Tokens:
    usages = (usage for record in records for usage in record.header.usage or ())
    return sum((Tokens(each.input_tokens, each.output_tokens) for each in usages), Tokens())


@dataclass(frozen=True, slots=True)
class TurnResult:
    """One turn, as recorded and as replayed.

    `ended` is how the recorded turn ended. Unless it was `answered`, it is replayed only as far as its record goes,
    and its replies are not compared.
    """

    number: int
    message: Json
    event: str | None
    ended: TurnEnding
    recorded_actions: list[Action]
    new_actions: list[Action]
    recorded_reply: Json
    new_reply: Json
    is_reworded: bool
    differences: list[Difference]
    recorded_tokens: Tokens
    new_tokens: Tokens

    def lines(self) -> Iterator[str]:
        yield f"Turn {self.number}: {_shown(self.event or self.message)}"
        yield from (f"  {escape_line(each.text)}" for each in self.differences)
        if self.is_reworded:
            yield f"  recorded reply: {_shown(self.recorded_reply)}"
            yield f"  new reply:      {_shown(self.new_reply)}"


@dataclass(frozen=True, slots=True)
class RunResult:
    """One run of a conversation. It is `different` if an action is, and `skipped`, for `reason`, if not replayed."""

    run: str
    tenant: str
    conversation: str | None
    labels: dict[str, str]
    reason: str | None = None
    turns: list[TurnResult] = field(default_factory=list)

    @property
    def status(self) -> Literal["same", "different", "skipped"]:
        if self.reason is not None:
            return "skipped"
        return "different" if any(each.differences for each in self.turns) else "same"

    @property
    def is_reworded(self) -> bool:
        return any(each.is_reworded for each in self.turns)

    @property
    def recorded_tokens(self) -> Tokens:
        return sum((each.recorded_tokens for each in self.turns), Tokens())

    @property
    def new_tokens(self) -> Tokens:
        return sum((each.new_tokens for each in self.turns), Tokens())

    def to_json(self) -> dict[str, Json]:
        tokens = {"recorded_tokens": asdict(self.recorded_tokens), "new_tokens": asdict(self.new_tokens)}
        return {"run": self.run, "status": self.status, "is_reworded": self.is_reworded} | tokens | asdict(self)

    def __str__(self) -> str:
        heading = escape_line(f"{self.run}: {self.status}" + (f", as {self.reason}" if self.reason else ""))
        # Where actions differ, the other turns' new wording would only hide that.
        turns = [each for each in self.turns if each.differences] or [each for each in self.turns if each.is_reworded]
        return "\n  ".join([heading, *(line for each in turns for line in each.lines())])


@dataclass(slots=True)
class ReplayReport:
    """The counts of runs, and the runs worth reading. `reworded` counts those of `same` that have another reply."""

    same: int = 0
    different: int = 0
    skipped: int = 0
    reworded: int = 0
    turns: int = 0
    recorded_tokens: Tokens = Tokens()
    new_tokens: Tokens = Tokens()
    skip_reasons: Counter[str] = field(default_factory=Counter)
    _kept: list[RunResult] = field(default_factory=list, repr=False)

    @property
    def passed(self) -> bool:
        """Whether no action differs. A replay that compared nothing, or skipped most conversations, has not passed."""
        return self.same > 0 and self.different == 0 and self.unchecked <= self.same

    @property
    def unchecked(self) -> int:
        """How many of the skipped runs have turns, which a change may affect."""
        return sum(count for reason, count in self.skip_reasons.items() if reason not in _NOTHING_TO_CHECK)

    @property
    def runs(self) -> list[RunResult]:
        """The different runs, then the skipped, then the reworded: up to 1,000 of each."""
        return sorted(self._kept, key=lambda each: (("different", "skipped", "same").index(each.status), each.run))

    def add_turn(self, turn: TurnResult) -> None:
        self.turns += 1
        self.recorded_tokens += turn.recorded_tokens
        self.new_tokens += turn.new_tokens

    def add_run(self, run: RunResult) -> None:
        if run.reason is not None:
            self.skip_reasons[run.reason] += 1
            place = self.skipped = self.skipped + 1
        elif run.status == "different":
            place = self.different = self.different + 1
        else:
            self.same += 1
            if not run.is_reworded:
                return
            place = self.reworded = self.reworded + 1
        if place <= RUNS_KEPT_MAX:
            self._kept.append(run)

    def to_json(self) -> dict[str, Json]:
        return {
            "same": self.same,
            "different": self.different,
            "skipped": self.skipped,
            "reworded": self.reworded,
            "turns": self.turns,
            "passed": self.passed,
            "recorded_tokens": asdict(self.recorded_tokens),
            "new_tokens": asdict(self.new_tokens),
            "skip_reasons": dict(self.skip_reasons),
            "runs": [each.to_json() for each in self.runs],
        }

    def __str__(self) -> str:
        shown = [each for each in self.runs if each.status != "same"][:_RUNS_SHOWN_MAX]
        more = self.different + self.skipped - len(shown)
        return "\n".join(
            [
                f"{self.different:,} different, {self.same:,} same ({self.reworded:,} reworded), "
                f"{self.skipped:,} skipped. Turns replayed: {self.turns:,}.",
                f"Tokens: {self.recorded_tokens} recorded; {self.new_tokens} new.",
                *map(str, shown),
                *([f"{more:,} more different or skipped runs are not shown."] if more else []),
            ]
        )


def _shown(value: Json) -> str:
    text = "(nothing)" if value is None else as_text(value)
    return escape_line(text if len(text) <= _SHOWN_CHARS_MAX else f"{text[:_SHOWN_CHARS_MAX]}…")
