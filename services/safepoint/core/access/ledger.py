"""Folds access events into the credentials that are recorded, and those that are revoked."""

import functools

from safepoint.core.access.events import AccessEvent, AccessEventKind, Credential
from safepoint.core.names import person_key

# A revocation outlasts what it revokes by this, so that a clock which is set back revives nothing.
_MARGIN_MICROSECONDS = 3600 * 1_000_000

_Holder = tuple[str, str] | None  # A tenant and a name, or None for everyone.


class Ledger:
    """The credentials that have been issued, and those that are revoked.

    No event undoes a revocation, and a repeated event changes nothing. So the topic may be read again.
    """

    def __init__(self) -> None:
        self.recorded: dict[str, Credential] = {}  # Revoked ones too, until they expire.
        self._revoked: dict[str, int] = {}  # When each revoked id expires.
        self._cutoffs: dict[_Holder, AccessEvent] = {}  # The latest revocation of all that a holder has.
        self._cutoffs_applied: dict[str, int] = {}  # When each of those events expires, by its id.

    def __len__(self) -> int:
        return len(self.recorded) + len(self._revoked) + len(self._cutoffs) + len(self._cutoffs_applied)

    def apply(self, event: AccessEvent, now: int) -> None:
        if _is_over(event.expires, now):
            return
        if credential := event.begun:
            self.recorded.setdefault(credential.id, credential)
        elif event.event is AccessEventKind.ALL_REVOKED:
            self._cut_off(None, event)
        elif event.event is AccessEventKind.NAME_REVOKED and event.tenant and event.name:
            self._cut_off(_holder(event.tenant, event.name), event)
        elif event.subject:
            self._revoked[event.subject] = max(event.expires, self._revoked.get(event.subject, 0))

    def _cut_off(self, holder: _Holder, event: AccessEvent) -> None:
        """Revoke what was recorded before the event, whatever its issuer's clock said, and the rest by its time."""
        if event.id in self._cutoffs_applied:
            return
        self._cutoffs_applied[event.id] = event.expires
        self._cutoffs[holder] = max(event, self._cutoffs.get(holder, event), key=lambda each: each.at)
        for each in self.recorded.values():
            if holder in (None, _holder(each.tenant, each.name)):
                self._revoked[each.id] = each.expires

    def is_revoked(self, credential: Credential) -> bool:
        if credential.id in self._revoked or credential.token in self._revoked:
            return True
        holders = (None, _holder(credential.tenant, credential.name)) if self._cutoffs else ()
        return any(credential.issued <= self._cutoffs[each].at for each in holders if each in self._cutoffs)

    def live(self, now: int) -> list[Credential]:
        """Return the recorded credentials that have neither expired nor been revoked, oldest first."""
        return [each for each in self.recorded.values() if now < each.expires and not self.is_revoked(each)]

    def drop_expired(self, now: int) -> None:
        self.recorded = {id: each for id, each in self.recorded.items() if not _is_over(each.expires, now)}
        self._cutoffs = {holder: each for holder, each in self._cutoffs.items() if not _is_over(each.expires, now)}
        self._revoked = {id: expires for id, expires in self._revoked.items() if not _is_over(expires, now)}
        self._cutoffs_applied = {id: at for id, at in self._cutoffs_applied.items() if not _is_over(at, now)}


def _is_over(expires: int, now: int) -> bool:
    return expires + _MARGIN_MICROSECONDS < now


@functools.lru_cache(maxsize=4096)
def _holder(tenant: str, name: str) -> _Holder:
    return tenant, person_key(name)
