import jsonpatch
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safepoint import BadRecord
from safepoint.core.state.patch import apply_patch, make_patch
from safepoint.core.state.values import freeze, thaw

# Few distinct leaves and keys, so that two trees have much in common, and 1 meets True and 1.0.
leaves = st.sampled_from([None, True, False, 0, 1, 1.0, -0.0, 2**63, "", "a\x00b", "é" * 300, "é" * 300 + "more"])
keys = st.sampled_from(["a", "b", "", "-", "0", "a/b", "~1", "\x00", "_0"])
trees = st.recursive(leaves, lambda inner: st.lists(inner, max_size=5) | st.dictionaries(keys, inner), max_leaves=15)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def exact(tree):
    return orjson.dumps(tree)


@seeded
@given(trees, trees)
def test_a_patch_turns_the_old_tree_into_exactly_the_new(old, new):
    before = freeze({"state": old}, "state")
    after = freeze({"state": new}, "state", before)
    assert exact(after) == exact({"state": new})
    assert exact(apply_patch(thaw(before), thaw(make_patch(before, after)))) == exact(after)


@seeded
@given(trees, trees)
def test_a_standard_patch_is_plain_json_patch(old, new):
    patch = make_patch({"state": old}, {"state": new}, standard=True)
    assert exact(jsonpatch.apply_patch({"state": old}, thaw(patch))) == exact({"state": new})


@seeded
@given(st.lists(keys, unique=True), st.lists(keys, unique=True))
def test_a_patch_keeps_the_order_of_keys_whose_values_are_too_large_to_write_again(old_keys, new_keys):
    old, new = ({key: key + "x" * 2000 for key in each} for each in (old_keys, new_keys))
    for before, after in ((old, new), ({"in": [old]}, {"in": [new]})):
        patch = make_patch(before, after)
        assert exact(jsonpatch.apply_patch(before, thaw(patch))) == exact(after)
        assert exact(patch).count(b"x" * 2000) == len(new.keys() - old.keys())


def test_many_small_values_in_a_new_order_are_written_again():
    old = {f"quote {number}": number for number in range(100)}
    new = dict(reversed(old.items()))
    assert exact(make_patch(old, new)) == exact([{"op": "replace", "path": "", "value": new}])
    assert exact(apply_patch(thaw(old), make_patch(old, new))) == exact(new)


MESSAGES = [{"role": "user", "content": f"message {number} " * 30} for number in range(200)]
NEW = {"role": "user", "content": "new"}
BY_NUMBER = {str(number): message for number, message in enumerate(MESSAGES)}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(MESSAGES, [*MESSAGES, NEW], id="append"),
        pytest.param(MESSAGES, [*MESSAGES[1:], NEW], id="sliding window"),
        pytest.param(MESSAGES, [MESSAGES[0], *MESSAGES[3:], NEW], id="window after a system prompt"),
        pytest.param(MESSAGES, [NEW, *MESSAGES], id="prepend"),
        pytest.param(MESSAGES, [*MESSAGES[:50], {**MESSAGES[50], "read": True}, *MESSAGES[51:]], id="edit"),
        pytest.param("transcript " * 9000, "transcript " * 9000 + "more", id="growing string"),
        pytest.param({"a": 1, "z": MESSAGES}, {"a": 1, "m": 2, "z": MESSAGES}, id="key in the middle"),
        pytest.param(BY_NUMBER, dict(sorted(BY_NUMBER.items(), key=lambda item: item[0] == "7")), id="key added again"),
    ],
)
def test_a_patch_is_as_small_as_the_change(old, new):
    before = freeze({"log": old}, "state")
    patch = make_patch(before, freeze({"log": new}, "state", before))
    assert len(orjson.dumps(patch)) < 200
    assert exact(apply_patch(thaw(before), patch)) == exact({"log": new})


def test_a_patch_that_does_not_fit_is_reported_without_the_state():
    with pytest.raises(BadRecord) as refused:
        apply_patch({"card": "4111"}, [{"op": "remove", "path": "/missing/key"}])
    assert "4111" not in str(refused.value)
