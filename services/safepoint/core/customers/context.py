"""The context that an agent starts a call with."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from safepoint.core.customers.interactions import Interaction, interaction_of, last_resolution
from safepoint.core.customers.profiles import Profile, profile_content
from safepoint.core.customers.sessions import lapses_at
from safepoint.core.limits import RECENT_INTERACTIONS
from safepoint.core.log.codec import content_of, parse
from safepoint.core.log.journal import Journal
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Status
from safepoint.core.ports import CustomerRows, Entry, RunRow, Topic
from safepoint.core.ports.contexts import Offsets

STORED_PARTS = ("profile", "recent", "session")


class Session(BaseModel):
    """An open run that the customer may be coming back to. `in_doubt` names its effects that have no result."""

    model_config = ConfigDict(frozen=True)

    id: str
    status: Status
    last_event: str | None
    facts: dict[str, Any]
    in_doubt: list[str] = Field(default_factory=list)


class Context(BaseModel):
    """What is known about the customer. `missing` names the parts and the loaders that it lacks.

    Unless `verified`, `customer` is only a hint from the caller's address, and every part is missing. If
    `missing` has "customer", the look-up of the caller failed or is not over.
    """

    model_config = ConfigDict(frozen=True)

    customer: str | None = None
    profile: dict[str, Any] | None = None
    recent: list[Interaction] = Field(default_factory=list)
    session: Session | None = None
    staged: bool = False
    missing: list[str] = Field(default_factory=list)
    verified: bool = False


def unstored_parts(changes: Offsets, stored: Offsets) -> set[str]:
    """Return the parts of a context that Postgres, at the offsets `stored`, has not brought up to date."""
    behind = {topic for (topic, number), offset in changes.items() if stored.get((topic, number), 0) <= offset}
    return {part for part in STORED_PARTS if (Topic.PROFILES if part == "profile" else Topic.CHECKPOINTS) in behind}


class SessionCandidate(BaseModel):
    session: Session
    lapses_at: int | None


class Assembled(BaseModel):
    """A context before it is known who reads it and when, which decides its session. The hydrator stages this."""

    content: Context
    candidates: list[SessionCandidate] = Field(default_factory=list)  # Best first.
    resolution: Any = None
    loaders: list[str] = Field(default_factory=list)  # Already called. An agent calls any others that it has.

    def add(self, loaded: Mapping[str, Any]) -> None:
        """Add the loaders' results. `loaded` has each loader's fields, or else why it gave none."""
        content = self.content
        layers = [fields for fields in loaded.values() if isinstance(fields, dict)]
        missing = content.missing + [name for name, result in loaded.items() if not isinstance(result, dict)]
        profile = _merged_profile(content.profile, layers, self.resolution)
        self.content = content.model_copy(update={"profile": profile, "missing": missing})
        self.loaders += loaded

    def context_at(self, now: int, except_run: str | None) -> Context:
        """Return the context with the best session that has not lapsed, and is not `except_run`."""
        for each in self.candidates:
            if each.session.id != except_run and (each.lapses_at is None or now < each.lapses_at):
                return self.content.model_copy(update={"session": each.session})
        return self.content


def assemble(
    keys: Keyring, customer: str, rows: CustomerRows, now: int, *, staged: bool = False, outdated: Collection[str] = ()
) -> Assembled:
    """Make a customer's context from their rows. The `outdated` parts are left out, and named as missing."""
    fields, candidates = None, []
    if rows.profile is not None and "profile" not in outdated:
        fields = profile_content(keys, parse(Profile, rows.profile)).fields
    ended = [] if "recent" in outdated else [interaction_of(run, end) for run, end in rows.ended]
    recent, resolution = ended[:RECENT_INTERACTIONS], last_resolution(ended)
    for run, entries in () if "session" in outdated else rows.sessions:
        if (lapse := lapses_at(run.head)) is None or now < lapse:
            candidates.append(SessionCandidate(session=_session(run, entries), lapses_at=lapse))
    profile, missing = _merged_profile(fields, [], resolution), [part for part in STORED_PARTS if part in outdated]
    content = Context(customer=customer, verified=True, profile=profile, recent=recent, staged=staged, missing=missing)
    return Assembled(content=content, candidates=candidates, resolution=resolution)


def with_interaction(context: Context, ended: Interaction) -> Context:
    """Return the context with a run that it lacks, or still shows as open."""
    recent = sorted([ended, *context.recent], key=lambda each: each.at, reverse=True)[:RECENT_INTERACTIONS]
    session = None if context.session and context.session.id == ended.id else context.session
    profile = _merged_profile(context.profile, [], last_resolution(recent)) if context.verified else context.profile
    return context.model_copy(update={"recent": recent, "session": session, "profile": profile})


def _session(run: RunRow, claims: Sequence[Entry]) -> Session:
    journal, head = Journal(), run.head
    for entry in claims:
        journal.apply(entry.record, content_of(entry.record))
    in_doubt = [effect.name for effect in head.open_effects]
    return Session(
        id=run.ref.id, status=head.status, last_event=head.last_event, facts=journal.facts, in_doubt=in_doubt
    )


def _merged_profile(
    profile: dict[str, Any] | None, layers: list[dict[str, Any]], resolution: Any
) -> dict[str, Any] | None:
    """Merge the loaders' fields into the profile, then add the last resolution. Later fields win."""
    if resolution is not None:
        layers = [*layers, {"last_resolution": resolution}]
    fields = {name: value for layer in layers for name, value in layer.items()}
    return (profile or {}) | fields if fields else profile


def seal_staged(keys: Keyring, tenant: str, customer: str, assembled: Assembled) -> bytes:
    return keys.encrypt(Assembled.__pydantic_serializer__.to_json(assembled), "context", tenant, customer)


def open_staged(keys: Keyring, tenant: str, customer: str, raw: bytes) -> Assembled:
    return parse(Assembled, keys.decrypt(raw, "context", tenant, customer))
