"""`turn.call` takes the functions that people have, and a turn that runs again gets the same result."""

import dataclasses
import datetime
import enum
from collections.abc import AsyncIterator
from unittest.mock import AsyncMock, Mock

import pytest
from pydantic import BaseModel

from safepoint.core.state import call_result_type


class Answer(BaseModel):
    text: str
    at: datetime.date = datetime.date(2026, 1, 2)


class Cited(Answer):
    source: str = "manual"


class Mood(enum.Enum):
    CALM = "calm"


@dataclasses.dataclass
class Hit:
    answer: Answer
    mood: Mood


def returning(value, annotation):
    async def ask():
        calls.append(value)
        return value

    calls = ask.calls = []
    ask.__annotations__ = {} if annotation is ... else {"return": annotation}
    return ask


async def in_two_attempts(world, chat, fn):
    results = []

    @world.sp.conversation("support", attempts=2)
    async def support(turn):
        results.append(await turn.call(fn))
        call_result_type._returned.clear()  # As in another process.
        if turn.attempt == 1:
            raise RuntimeError

    return await chat.say("hello"), results


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Answer(text="hi"), ...),
        ({"hits": ([Hit(Answer(text="hi"), Mood.CALM)], Mood.CALM)}, ...),
        (Answer(text="hi"), Answer | AsyncIterator[Answer]),  # As a model provider's library has it.
        (Answer.model_construct(text=None), Answer),  # Those do not validate their answers.
        (Answer(text="hi"), "OnlyForTheTypeChecker"),
        (Cited(text="hi"), Answer),
        (None, str),
    ],
)
async def test_a_result_keeps_its_classes_whatever_the_annotation(world, chat, value, annotation):
    _, results = await in_two_attempts(world, chat, ask := returning(value, annotation))
    assert (results, ask.calls) == ([value, value], [value])


@pytest.mark.parametrize("mock", [Mock, AsyncMock])
async def test_a_mock_can_stand_for_the_model(world, chat, mock):
    _, results = await in_two_attempts(world, chat, ask := mock(return_value=Answer(text="hi")))
    assert (results, ask.call_count) == ([Answer(text="hi")] * 2, 1)


async def test_a_result_that_would_change_is_refused(world, chat):
    reply, results = await in_two_attempts(world, chat, lambda: {1: "one"})
    assert results == [] and "would not come back" in reply.error
