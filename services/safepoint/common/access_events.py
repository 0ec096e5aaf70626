"""Makes, writes and parses the messages of the `access` topic."""

import secrets
import time

from pydantic import ValidationError

from safepoint.core.access.events import CREDENTIAL_HOURS_MAX, AccessEvent, AccessEventKind, Credential
from safepoint.core.access.exports import ExportEvent
from safepoint.core.errors import ConfigError
from safepoint.core.ports import Log, Message, Topic
from safepoint.core.times import microseconds


def now() -> int:
    """Return the time by the clock that tokens expire by."""
    return microseconds(time.time())


def event_about(credential: Credential, kind: AccessEventKind, actor: str | None) -> AccessEvent:
    return AccessEvent(
        event=kind,
        v=1,
        id=secrets.token_hex(16),
        at=credential.issued if kind in (AccessEventKind.TOKEN_ISSUED, AccessEventKind.SIGNED_IN) else now(),
        expires=credential.expires,
        subject=credential.id,
        token=credential.token,
        tenant=credential.tenant,
        name=credential.name,
        role=credential.role,
        actor=actor,
    )


def longest_revocation(kind: AccessEventKind, actor: str | None, **fields: str) -> AccessEvent:
    """Make a revocation of credentials whose expiry is not known. It lasts as long as any can."""
    at = now()
    expires = at + microseconds(CREDENTIAL_HOURS_MAX * 3600)
    return AccessEvent(event=kind, v=1, id=secrets.token_hex(16), at=at, expires=expires, actor=actor, **fields)


async def append_event(log: Log, event: AccessEvent | ExportEvent) -> None:
    if (count := await log.partitions(Topic.ACCESS)) != 1:
        raise ConfigError(
            f"The topic `access` has {count} partitions, and only the first is read. Delete it, run "
            "`safepoint migrate`, and change the gateway's and the console's secrets, as its revocations go with it."
        )
    await log.append(Topic.ACCESS, event.key, event.model_dump_json(exclude_none=True).encode())


def read_event(message: Message) -> AccessEvent | None:
    """Parse an event, or return None for any other message. To raise would lock everyone out until it expired."""
    try:
        return AccessEvent.model_validate_json(message.value or b"")
    except ValidationError:
        return None
