"""Every shape of edit to a list takes linear work, and gives a patch as small as the edit."""

import random

import jsonpatch
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safepoint import BadRecord
from safepoint.core.state import block_list, patch
from safepoint.core.state.patch import apply_patch, make_patch
from safepoint.core.state.values import freeze, thaw
from tests.support.work import lines_run

CLEARED = {"role": "tool", "content": "[cleared, as the conversation had grown too long]"}


def messages(count, first=0):
    return [{"role": "user", "content": f"message {number} " * 20} for number in range(first, first + count)]


def answers(count):
    """Only two different items, in no pattern."""
    return random.Random(0).choices([CLEARED, *messages(1)], k=count)


def edited(items, every):
    return [each | {"content": ""} if index % every == 1 else each for index, each in enumerate(items)]


def without(items, every):
    return [each for index, each in enumerate(items) if index % every != 1]


def in_rows(items):
    return [items[start : start + 50] for start in range(0, len(items), 50)]


def by_number(items):
    return {str(number): each for number, each in enumerate(items)}


# For a size: the old value, the new one, and how many operations the patch may have.
SHAPES = {
    "scattered edits": lambda n: (messages(n), edited(messages(n), 4), n // 4),
    "every item edited": lambda n: (messages(n), [each | {"read": True} for each in messages(n)], n),
    "scattered inserts": lambda n: (without(messages(n), 4), messages(n), n // 4),
    "scattered removals": lambda n: (messages(n), without(messages(n), 4), n // 4),
    "shuffled": lambda n: (messages(n), random.Random(0).sample(messages(n), n), n),
    "reversed": lambda n: (messages(n), messages(n)[::-1], n),
    "a tenth moved to the end": lambda n: (messages(n), messages(n)[n // 10 :] + messages(n // 10), n // 10),
    "all equal, with edits": lambda n: ([CLEARED] * n, edited([CLEARED] * n, 4), n // 4),
    "many equal, with removals": lambda n: (answers(n), without(answers(n), 50), n // 50),
    "many equal, sliding": lambda n: (answers(n), answers(n + n // 10)[n // 10 :], n // 5),
    "nested": lambda n: (in_rows(messages(n)), in_rows(edited(messages(n), 4)), n // 4),
    "sliding": lambda n: (messages(n), messages(n, first=3), 6),
    "nothing in common": lambda n: (messages(n), messages(n, first=n), 1),
    "numbers": lambda n: (list(range(n)), random.Random(0).sample(range(n), n), 1),
    "keys reversed": lambda n: (by_number(messages(n)), dict(reversed(by_number(messages(n)).items())), 2 * n),
    "a long string": lambda n: (["text " * n], ["text " * n + "more"], 1),
}


def round_trip(old, new):
    operations = make_patch(old, freeze(new, "state", old))
    assert orjson.dumps(apply_patch(thaw(old), thaw(operations))) == orjson.dumps(new)
    return operations


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_items_take_about_ten_times_the_work(shape):
    few, many = (lines_run(round_trip, *SHAPES[shape](size)[:2]) for size in (200, 2000))
    assert many < 14 * few


@pytest.mark.parametrize("shape", SHAPES)
def test_a_patch_has_no_more_operations_than_the_edit(shape):
    old, new, most = SHAPES[shape](1000)
    operations = round_trip(old, new)
    assert len(operations) <= most
    assert len(orjson.dumps(operations)) < 1.2 * len(orjson.dumps(new))
    if shape not in ("numbers", "nothing in common"):
        assert "" not in [each["path"] for each in operations], "the whole was not written again"


def test_items_that_only_move_are_not_written_again():
    assert {each["op"] for each in round_trip(*SHAPES["shuffled"](500)[:2])} == {"move"}


# Items that are large enough to move and too small to, and lists of them. Few differ, so that many repeat.
ITEMS = [*messages(12), 1, True, 1.0, None, messages(3), messages(3)[::-1]]
lists = st.lists(st.sampled_from(ITEMS), max_size=25)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(lists, lists)
def test_a_patch_between_any_two_lists_is_exact_and_standard(old, new):
    assert orjson.dumps(jsonpatch.apply_patch(thaw(old), thaw(round_trip(old, new)))) == orjson.dumps(new)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(block_list, "BLOCK_ITEMS", 4)
    monkeypatch.setattr(patch, "BLOCK_ITEMS", 4)


@pytest.mark.parametrize("seed", range(20))
def test_a_long_list_comes_back_exactly_after_any_mix_of_edits(small_blocks, seed):
    chance = random.Random(seed)
    old = chance.choices(messages(chance.choice([2, 20, 2000])), k=300)
    new = list(old)
    for _ in range(chance.choice([3, 30, 100])):
        start, length, place = chance.randrange(len(new) + 1), chance.choice([1, 1, 1, 40]), chance.randrange(300)
        taken, new[start : start + length] = new[start : start + length], []
        new[place:place] = chance.choice([taken, [], taken * 2, edited(taken, 2), messages(length, first=place)])
    round_trip({"in": old}, {"in": new})


def test_many_operations_on_a_long_list_never_shift_all_of_it(small_blocks, monkeypatch):
    longest, insert = set(), block_list.BlockList.insert

    def counted(blocks, index, item):
        insert(blocks, index, item)
        longest.add(max(map(len, blocks._blocks)))

    monkeypatch.setattr(block_list.BlockList, "insert", counted)
    round_trip(*SHAPES["reversed"](200)[:2])
    assert max(longest) == 8


@pytest.mark.parametrize(
    "wrong",
    [
        {"op": "remove", "path": "/60"},
        {"op": "add", "path": "/61", "value": 1},
        {"op": "add", "path": "/1"},
        {"op": "move", "from": "/0", "path": "/60"},
        {"op": "move", "path": "/1"},
        {"op": "remove", "path": "/-1"},
        {"op": "remove", "path": 1},
        {"op": "remove", "path": "/missing/1"},
    ],
)
def test_a_long_patch_that_does_not_fit_is_refused(small_blocks, wrong):
    with pytest.raises(BadRecord):
        apply_patch(list(range(100)), [{"op": "remove", "path": "/0"}] * 40 + [wrong])


def test_extending_a_string_leaves_other_references_to_it_alone():
    text = "text " * 100
    extended = apply_patch([text, text], [{"op": "append", "path": "/0", "value": "more"}])
    assert extended == ["text " * 100 + "more", "text " * 100]
