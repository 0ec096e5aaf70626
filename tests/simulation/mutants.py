"""Each takes one safeguard out of the real code, for as long as a test lasts."""

import inspect
import sys
import textwrap
from unittest import mock

from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.writer import Writer

# The class, the method, a piece of its source, and what takes that piece's place.
MUTANTS = {
    "no fence": (
        Opening,
        "_fence",
        "fields = self.adopt(reading.head) if self.adopt else {}",
        "if not self.adopt: return Writer(self.backend, self.background, self.ref, lease, position), loaded\n"
        "        fields = self.adopt(reading.head)",
    ),
    "no lease check after the ack": (
        Writer,
        "_confirm",
        "await self.backend.hot.check(self._lease)",
        "LeaseState.HELD",
    ),
    "no check before the fence": (Opening, "_fence", "    await self._check(lease)\n", "    pass\n"),
    "an unclean release leaves a hot copy": (Writer, "release", "not (self._unconfirmed or ", "not ("),
    "no log confirmation without Redis": (Writer, "_confirm", "state is None or ", ""),
    "a retaken lease is trusted": (Writer, "_retake", "self._lease_is_new = True", "pass"),
}


def mutated(name):
    owner, method, piece, replacement = MUTANTS[name]
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert source.count(piece) == 1, f"{owner.__name__}.{method} has changed. Update the mutant {name!r}."
    defined = {}
    exec(source.replace(piece, replacement), vars(sys.modules[owner.__module__]), defined)
    return mock.patch.object(owner, method, defined[method])
