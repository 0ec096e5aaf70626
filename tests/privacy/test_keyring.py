import os

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safepoint import BadRecord, ConfigError, KeyMissing
from safepoint.core.log.codec import content_of, decode, reencrypt
from safepoint.core.log.keys import NO_KEYS, Keyring, parse_keys
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from tests.privacy.common import key
from tests.support.records import seal


def ring(*keys):
    return Keyring(parse_keys(",".join(keys)), os.urandom)


def record(keys, tenant="t", run="r"):
    return seal(RunRef(tenant, run), Kind.SIGNAL, "e", 1, {"salt": "s", "data": "secret"}, keys)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text(), st.integers(1, 3000))
def test_content_comes_back_equal_and_never_looks_the_same_twice(text, times):
    keys, plain = ring(key("a")), orjson.dumps({"text": text * times})
    first, second = keys.encrypt(plain, "run", "t", "r"), keys.encrypt(plain, "run", "t", "r")
    assert first != second
    assert keys.decrypt(first, "run", "t", "r") == plain


@pytest.mark.parametrize("owner", [("run", "other", "r"), ("run", "t", "other"), ("profile", "t", "r"), ("run", "tr")])
def test_content_opens_only_for_its_owner(owner):
    keys = ring(key("a"))
    with pytest.raises(BadRecord, match="wrong_tag"):
        keys.decrypt(keys.encrypt(b"{}", "run", "t", "r"), *owner)


def test_a_changed_byte_or_another_records_content_is_refused():
    keys = ring(key("a"))
    raw = record(keys).raw
    flipped = raw[:-20] + (b"A" if raw[-20:-19] != b"A" else b"B") + raw[-19:]
    other = seal(RunRef("t", "r"), Kind.SIGNAL, "e", 1, {"salt": "other"}, keys).raw
    swapped = raw.partition(b"\n")[0] + b"\n" + other.partition(b"\n")[2]
    for damaged, cause in ((flipped, "wrong_tag"), (swapped, "wrong_hash")):
        with pytest.raises(BadRecord, match=cause):
            content_of(decode(damaged, keys))


@pytest.mark.parametrize(
    ("keys", "cause"), [(NO_KEYS, "lacks"), (ring(key("b")), "lacks"), (ring(key("a", "x")), "is not the one")]
)
def test_a_missing_or_wrong_key_is_told_from_damage(keys, cause):
    with pytest.raises(KeyMissing, match=f"'a'.* {cause}"):
        content_of(decode(record(ring(key("a"))).raw, keys))


def test_no_id_changes_with_the_key():
    plain, both = record(NO_KEYS), ring(key("b"), key("a"))
    old = decode(record(ring(key("a"))).raw, both)
    new = decode(reencrypt(old).raw, ring(key("b")))
    assert plain.id == old.id == new.id
    assert [each.key_label for each in (plain, new, old)] == [None, *both.labels]
    assert (content_of(new), new.size) == (content_of(plain), len(plain.raw))


def test_hashes_depend_on_the_key_and_end_with_the_one_made_without():
    both = ring(key("b"), key("a")).hashes("address")
    assert both == [ring(key("b")).hashes("address")[0], *ring(key("a")).hashes("address")]
    assert len(set(both)) == 3
    assert both[-1:] == NO_KEYS.hashes("address")


def test_keys_may_be_spaced_or_on_lines_of_their_own():
    assert parse_keys(f" {key('a')} ,\r\n{key('b')}\n") == parse_keys(f"{key('a')},{key('b')}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (key("a")[2:], "Key 1 .* is not id:base64key"),
        (f"{key('a')},{key('a', 'x')}", "Key 2 .* same id"),
        ("a:c2VjcmV0", "has 6 bytes, and needs 32"),
        ("a:not base64!", "not valid base64"),
        (" , ", "is missing"),
    ],
)
def test_a_bad_key_is_refused_without_being_repeated(text, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        parse_keys(text)
    assert text not in str(refusal.value)
