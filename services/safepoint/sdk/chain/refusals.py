"""Errors that every reader and writer of a run raises alike."""

from safepoint.core.errors import ConfigError, RunErased
from safepoint.core.log.head import Head
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import Archive, Backend


def archive_of(backend: Backend, what: str) -> Archive:
    if backend.archive is None:
        raise ConfigError(f"{what} needs the archive, and this process has none. Set SAFEPOINT_ARCHIVE_URL.")
    return backend.archive


def erased(ref: RunRef, head: Head) -> RunErased:
    how, advice = head.removed or "deleted", "Open it again to start afresh."
    if head.gone_for_good:
        advice = "Use another id, as a new run of this one would repeat its effects."
    if head.removed in (Outcome.ERASED, Outcome.PURGED):
        how = "purged" if head.removed is Outcome.PURGED else "erased or deleted"
        advice += " If that is safe, `sp.delete(id, free_id=True)` frees the id."
    return RunErased(f"Run {ref.id!r} was {how}, and its content is gone. {advice}")


def refuse_if_gone(ref: RunRef, head: Head) -> None:
    if head.gone_for_good:
        raise erased(ref, head)
