"""Tells whether a dead letter is a customer's. Its message could not be parsed, so only its bytes can be searched."""

import itertools
import re
from collections.abc import Sequence

import orjson

from safepoint.core.customers.profiles import customer_key
from safepoint.core.customers.renumbering import spellings
from safepoint.core.log.dead_letters import DeadLetter
from safepoint.core.names import RunRef

_TENANT = re.compile(rb'"tenant"\s*:\s*("(?:[^"\\]|\\.)*")')
# An address may follow an escape such as JSON's \n, and may end a sentence.
_WHOLE_ADDRESS = rb"(?:(?<![\w.])|(?<=\\[nrt]))(?i:%b)(?!\.?\w)"
_ANY_ADDRESS = re.compile(
    rb'"customer_address"\s*:\s*"([^"\\]{1,256})"'
    rb"|(\+\d[\d ()-]{5,20}\d)"
    rb"|(?:\\[nrt]|(?<![\w.+\\-]))([\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8})"
)
LETTER_ADDRESSES_MAX = 100


def addresses_in(letter: DeadLetter, tenant: str) -> set[str]:
    """Return the first addresses in a letter, as it spells them, unless it is another tenant's."""
    found = _ANY_ADDRESS.finditer(_text_for(letter, tenant))
    return {
        b"".join(each.groups(b"")).decode(errors="replace") for each in itertools.islice(found, LETTER_ADDRESSES_MAX)
    }


def _text_for(letter: DeadLetter, tenant: str) -> bytes:
    """Return the letter's value and headers, or nothing if it names another tenant."""
    text = b"\n".join([letter.value or b"", *(value or b"" for _, value in letter.headers)])
    named = _TENANT.search(text)
    return text if named is None or named[1] == orjson.dumps(tenant) else b""


class Mentions:
    def __init__(self, tenant: str, customer: str, runs: Sequence[RunRef], addresses: Sequence[str]) -> None:
        self._tenant = tenant
        self._keys = {key.encode() for key in (customer_key(tenant, customer), *(run.key for run in runs))}
        fields = [(b"customer", customer), *((b"run", run.id) for run in runs)]
        patterns = [rb'"%b"\s*:\s*%b' % (name, re.escape(orjson.dumps(value))) for name, value in fields]
        spelled = [each for address in addresses for each in {address, *spellings(address)}]
        patterns += [_WHOLE_ADDRESS % re.escape(address.encode()) for address in spelled]
        self._pattern = re.compile(b"|".join(patterns))

    def found_in(self, letter: DeadLetter) -> bool:
        """Return whether the letter has a key of the customer's or, unless it is another tenant's, an id or address."""
        return letter.key in self._keys or self._pattern.search(_text_for(letter, self._tenant)) is not None
