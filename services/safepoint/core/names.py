"""Checks ids and names where they enter, and derives keys from them."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from safepoint.core.errors import InvalidArgument
from safepoint.core.limits import LABEL_CHARS_MAX, LABELS_MAX, LIST_ROWS_MAX, NAME_BYTES_MAX

DEFAULT_TENANT = "default"


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"The {what} must be a string that is not empty.")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"The {what} holds half of a surrogate pair, which is not valid Unicode.") from None
    if size > NAME_BYTES_MAX:
        raise InvalidArgument(f"The {what} is {size:,} bytes long and the limit is {NAME_BYTES_MAX}. Shorten it.")
    if "\0" in name:
        raise InvalidArgument(f"The {what} holds a NUL character. Values may; ids and names may not.")
    return name


def check_person(name: object, what: str) -> str:
    """Check the name of someone who acts, for the audit trail. A blank name names nobody."""
    checked = check_name(name, what)
    if is_blank(checked):
        raise InvalidArgument(f"The {what} is blank. Give the name of the person who does this.")
    return checked


def check_actor(actor: str | None) -> str | None:
    return None if actor is None else check_person(actor, "actor")


def is_blank(text: str) -> bool:
    """Whether the text has nothing but spaces and invisible characters."""
    return not any(map(_is_visible, text))


def find_person(name: str | None, names: Iterable[str]) -> str | None:
    """Return the spelling under which `names` lists this person, if it does.

    Spaces, invisible characters, letter case and Unicode form do not make another person.
    """
    if name is None:
        return None
    return next((each for each in names if person_key(each) == person_key(name)), None)


def person_key(name: str) -> str:
    return "".join(filter(_is_visible, unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())))


def _is_visible(char: str) -> bool:
    return not char.isspace() and unicodedata.category(char) not in ("Cc", "Cf")


def check_labels(labels: object) -> dict[str, str] | None:
    if labels is None:
        return None
    if (
        not isinstance(labels, Mapping)
        or len(labels) > LABELS_MAX
        or any(len(check_name(each, "label")) > LABEL_CHARS_MAX for pair in labels.items() for each in pair)
    ):
        raise InvalidArgument(
            f"`labels` must be a dict of at most {LABELS_MAX} strings, each of up to {LABEL_CHARS_MAX} characters."
        )
    return dict(labels) or None


def check_limit(limit: object) -> int:
    if type(limit) is not int or not 1 <= limit <= LIST_ROWS_MAX:
        raise InvalidArgument(f"`limit` must be a whole number from 1 to {LIST_ROWS_MAX:,}.")
    return limit


def hash_of(data: bytes) -> str:
    """Return the first 128 bits of SHA-256, in hex."""
    return hashlib.sha256(data).hexdigest()[:32]


def key_of(*names: str) -> str:
    """Return a fixed-width key for names, so that no character in them means anything to Kafka or Redis."""
    return hash_of("\0".join(names).encode())


@dataclass(frozen=True, slots=True)
class RunRef:
    """Names one run. Its `key` routes it in Kafka, Redis and Postgres."""

    tenant: str
    id: str
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", key_of(check_name(self.tenant, "tenant"), check_name(self.id, "run id")))
