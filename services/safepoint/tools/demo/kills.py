"""Plans where a replay's workers are killed."""

import itertools
import math
import random
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from safepoint.core.errors import InvalidArgument
from safepoint.tools.demo.conversations import Conversation

KILLS_DEFAULT = 10


class Moment(StrEnum):
    IN_TURN = "in_turn"  # The state has changed, and is not saved.
    BEFORE_CALL = "before_call"  # The intent is saved, and the provider has heard nothing.
    AFTER_CALL = "after_call"  # The provider has acted, and the result is not saved.


class KillPoint(NamedTuple):
    conversation: str
    moment: Moment
    place: str  # The name of a step or of an effect.


def turn_name(position: int) -> str:
    return f"turn {position}"


def plan_kills(conversations: Sequence[Conversation], count: int | None, seed: int) -> list[KillPoint]:
    """Choose kill points, half of them inside effects. With too few writes a third are, and some writes repeat."""
    turns = [(each.id, turn_name(position)) for each in conversations for position in range(len(each.messages))]
    writes = [(each.id, call.name) for each in conversations for call in each.writes]
    if count is None:
        count = min(KILLS_DEFAULT, len(turns) // 4)
    if not 0 <= count <= len(turns):
        raise InvalidArgument(
            f"--kills must be from 0 to {len(turns):,} for this file, one for each of its turns, and not {count:,}."
        )
    chance = random.Random(seed)
    chance.shuffle(writes)
    in_effects = max(math.ceil(count / 3), min(math.ceil(count / 2), len(writes))) if writes else 0
    moments = itertools.cycle((Moment.AFTER_CALL, Moment.BEFORE_CALL))
    points = [
        KillPoint(run_id, next(moments), name) for run_id, name in itertools.islice(itertools.cycle(writes), in_effects)
    ]
    return points + [
        KillPoint(run_id, Moment.IN_TURN, name) for run_id, name in chance.sample(turns, count - in_effects)
    ]
