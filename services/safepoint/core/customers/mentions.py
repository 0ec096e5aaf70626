"""Tells whether a dead letter is a customer's. Its message could not be parsed, so only its bytes can be searched."""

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


class Mentions:
    def __init__(self, tenant: str, customer: str, runs: Sequence[RunRef], addresses: Sequence[str]) -> None:
        self._tenant = orjson.dumps(tenant)
        self._keys = {key.encode() for key in (customer_key(tenant, customer), *(run.key for run in runs))}
        fields = [(b"customer", customer), *((b"run", run.id) for run in runs)]
        patterns = [rb'"%b"\s*:\s*%b' % (name, re.escape(orjson.dumps(value))) for name, value in fields]
        spelled = [each for address in addresses for each in spellings(address) or [address]]
        patterns += [_WHOLE_ADDRESS % re.escape(address.encode()) for address in spelled]
        self._pattern = re.compile(b"|".join(patterns))

    def found_in(self, letter: DeadLetter) -> bool:
        """Return whether the letter has a key of the customer's or, unless it is another tenant's, an id or address."""
        if letter.key in self._keys:
            return True
        text = b"\n".join([letter.value or b"", *(value or b"" for _, value in letter.headers)])
        tenant = _TENANT.search(text)
        return (tenant is None or tenant[1] == self._tenant) and self._pattern.search(text) is not None
