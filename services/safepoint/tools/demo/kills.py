"""Plans where a playback's workers are killed."""

import itertools
import math
import random
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from safepoint.core.errors import InvalidArgument
from safepoint.tools.demo.recording import Conversation

KILLS_DEFAULT = 10


class Moment(StrEnum):
    IN_TURN = "in_turn"  # The model has answered and the state has changed, and the turn has not ended.
    BEFORE_CALL = "before_call"  # The intent is saved, and the provider has heard nothing.
    AFTER_CALL = "after_call"  # The provider has acted, and the result is not saved.


class KillPoint(NamedTuple):
    conversation: str
    moment: Moment
    place: str  # The name of one of the model's answers, or of a write.


def answer_name(turn: int, calls_made: int) -> str:
    """Name the answer that the model gives in a turn, counted from 1, after this many of the turn's calls."""
    return f"turn {turn}, after {calls_made} calls"


def plan_kills(conversations: Sequence[Conversation], count: int | None, seed: int) -> list[KillPoint]:
    """Choose kill points, half of them inside writes. With too few writes a third are. A point may repeat."""
    messages = sum(each.length for each in conversations)
    if count is None:
        count = min(KILLS_DEFAULT, messages // 4)
    if not 0 <= count <= messages:
        raise InvalidArgument(
            f"--kills must be from 0 to {messages:,} for this file, one for each of its messages, and not {count:,}."
        )
    writes = [(each.id, call.name) for each in conversations for call in each.writes]
    answers = [
        (each.id, answer_name(number, calls_made))
        for each in conversations
        for number, turn in enumerate(each.turns, 1)
        for calls_made in range(len(turn.calls) + 1)
    ]
    chance = random.Random(seed)
    in_writes = max(math.ceil(count / 3), min(math.ceil(count / 2), len(writes))) if writes else 0

    def choose(places: list[tuple[str, str]], number: int, *moments: Moment) -> list[KillPoint]:
        chosen = itertools.islice(itertools.cycle(chance.sample(places, len(places))), number)
        return [KillPoint(id, moment, name) for (id, name), moment in zip(chosen, itertools.cycle(moments))]

    return [
        *choose(writes, in_writes, Moment.AFTER_CALL, Moment.BEFORE_CALL),
        *choose(answers, count - in_writes, Moment.IN_TURN),
    ]
