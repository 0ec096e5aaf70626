"""Reads the dead-letter topic, and retries its messages."""

import contextlib
import re
from collections import defaultdict

from pydantic import Field

from safepoint.common.scanning import whole_topic
from safepoint.core.customers.profiles import Profile
from safepoint.core.errors import BadRecord, InvalidArgument, KeyMissing
from safepoint.core.log.codec import decode, parse, value_of
from safepoint.core.log.dead_letters import DeadLetter
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Topic

# Once this many bytes have been read, later letters are kept without their messages. `with_message` reads one again.
_KEPT_BYTES_MAX = 16 * 1024 * 1024
_KEY_LABEL_CHARS = 64


class _Stub(DeadLetter):
    """A letter without its message. Of an encrypted one it has only the start, which names the key."""

    written_at: tuple[int, int] = Field(exclude=True)  # Its own partition and offset.


async def with_message(backend: Backend, letter: DeadLetter) -> DeadLetter:
    """Return a letter from `read_dead_letters` with its message, which may have to be read again."""
    if not isinstance(letter, _Stub):
        return letter
    page = await backend.log.read(Topic.DEAD_LETTERS, *letter.written_at)
    whole = parse(DeadLetter, value_of(page.messages[0]))
    return whole.model_copy(update={"consumer": letter.consumer, "retried": letter.retried})


async def read_dead_letters(backend: Backend) -> list[DeadLetter]:
    """Return one letter for each refused message, oldest first, however many consumers refused it.

    Erased customers' letters are left out. The messages stay encrypted, so this needs no key.
    """
    letters: dict[str, DeadLetter] = {}
    refused_by, retried_for = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    size = 0
    async for message in whole_topic(backend.log, Topic.DEAD_LETTERS):
        with contextlib.suppress(BadRecord):
            letter = parse(DeadLetter, value_of(message))
            if (size := size + len(message.value or b"")) > _KEPT_BYTES_MAX:
                start = letter.encrypted and letter.encrypted[:_KEY_LABEL_CHARS]
                left: dict[str, object] = {"key": None, "value": None, "headers": [], "encrypted": start}
                letter = _Stub(**dict(letter) | left, written_at=(message.partition, message.offset))
            first = letters.setdefault(letter.id, letter)
            first.erased = first.erased or letter.erased
            (retried_for if letter.retried else refused_by)[letter.id].update(letter.consumer.split(", "))
    for letter in letters.values():
        # A consumer that lags may refuse a message after it was retried for another.
        waiting = refused_by[letter.id] - retried_for[letter.id]
        letter.retried, letter.consumer = not waiting, ", ".join(sorted(waiting or retried_for[letter.id]))
    return [letter for letter in letters.values() if not letter.erased]


async def waiting_dead_letters(backend: Backend) -> list[DeadLetter]:
    """Return the letters that can be retried, without those that a lagging consumer wrote about an erased run."""
    letters = [letter for letter in await read_dead_letters(backend) if not letter.retried]
    runs = {
        letter.id: key for letter in letters if (key := _run_key(await with_message(backend, letter), backend.keys))
    }
    heads = (await backend.store.heads(list(set(runs.values()))))[1] if runs else {}
    erased = {key for key, head in heads.items() if head.removed is Outcome.ERASED}
    return [letter for letter in letters if runs.get(letter.id) not in erased]


def _run_key(letter: DeadLetter, keys: Keyring) -> str | None:
    with contextlib.suppress(KeyMissing, BadRecord):  # Then it cannot be retried either.
        message = letter.decrypted(keys)
        if letter.topic is Topic.HANDOFFS:
            with contextlib.suppress(BadRecord, InvalidArgument):  # A reply has its conversation's key.
                header = decode(message.value or b"").header
                return RunRef(header.tenant, header.run).key
        key = message.key or b""
        return key.decode() if re.fullmatch(rb"[0-9a-f]{32}", key) else None
    return None


async def retry_dead_letter(backend: Backend, letter: DeadLetter) -> None:
    """Send a letter's message to its topic again. If it is refused again, it gets a letter with a new id."""
    if letter.too_large:
        raise InvalidArgument(f"The message {letter.id} is over the size limit. Its sender must send a smaller one.")
    letter = (await with_message(backend, letter)).decrypted(backend.keys)
    # Only the tracer reads `steps`, so the other consumers get no second copy.
    topic = Topic.STEPS if letter.consumer == "tracer" else letter.topic
    if not await _is_replaced_profile(backend, letter):
        await backend.log.append(topic, letter.key, letter.value, letter.headers)
    await backend.log.append(Topic.DEAD_LETTERS, *letter.closed("retried").as_message())


async def _is_replaced_profile(backend: Backend, letter: DeadLetter) -> bool:
    """Whether the letter holds a profile that is older than the stored one. The persister would take it for new."""
    if letter.topic is Topic.PROFILES:
        with contextlib.suppress(BadRecord):
            profile = parse(Profile, letter.value or b"")
            (stored,) = await backend.store.customers([(profile.tenant, profile.customer)])
            return stored.profile is not None and parse(Profile, stored.profile).at > profile.at
    return False
