"""Lists and revokes tokens and console sessions, for an operator."""

from collections.abc import AsyncIterator

from safepoint.common.access_events import append_event, event_about, longest_revocation, now, read_event
from safepoint.common.scanning import whole_topic
from safepoint.core.access.events import AccessEvent, AccessEventKind, Credential
from safepoint.core.access.ledger import Ledger
from safepoint.core.errors import NotFound
from safepoint.core.names import find_person
from safepoint.core.ports import Log, Topic


async def access_events(log: Log) -> AsyncIterator[AccessEvent]:
    """Yield each event that the topic has, in order. One that was written twice comes once."""
    seen = set()
    async for message in whole_topic(log, Topic.ACCESS):
        if (event := read_event(message)) and event.id not in seen:
            seen.add(event.id)
            yield event


async def read_ledger(log: Log) -> Ledger:
    ledger, at = Ledger(), now()
    async for event in access_events(log):
        ledger.apply(event, at)
    return ledger


async def live_credentials(log: Log, name: str | None = None) -> list[Credential]:
    """Return the recorded tokens and sessions that still count, in every tenant."""
    return [each for each in (await read_ledger(log)).live(now()) if name is None or find_person(name, [each.name])]


async def revoke(log: Log, credential: Credential, actor: str) -> None:
    kind = AccessEventKind.TOKEN_REVOKED if credential.kind == "token" else AccessEventKind.SESSION_REVOKED
    await append_event(log, event_about(credential, kind, actor))


async def revoke_id(log: Log, id: str, actor: str, *, force: bool) -> Credential | None:
    """Revoke a token or a session, and return it. With `force`, an id that is not recorded is taken for a token's."""
    if credential := (await read_ledger(log)).recorded.get(id):
        await revoke(log, credential, actor)
    elif force:
        await append_event(log, longest_revocation(AccessEventKind.TOKEN_REVOKED, actor, subject=id))
    else:
        raise NotFound(
            f"No token or session with the id {id} is recorded, or it has expired. Check `safepoint tokens list`. "
            "For a token that is not listed, give the token itself, or add --force."
        )
    return credential


async def revoke_name(log: Log, tenant: str, name: str, actor: str) -> list[Credential]:
    """Revoke all that a name has in a tenant, recorded or not. Returns what it had on record, in every tenant."""
    had = await live_credentials(log, name)
    await append_event(log, longest_revocation(AccessEventKind.NAME_REVOKED, actor, tenant=tenant, name=name))
    return had


async def revoke_all(log: Log, actor: str | None) -> None:
    await append_event(log, longest_revocation(AccessEventKind.ALL_REVOKED, actor))
