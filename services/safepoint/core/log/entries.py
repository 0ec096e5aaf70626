"""The parts of a run's journal, as a snapshot stores them."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from safepoint.core.log.records import Outcome, Place

# In place of a fingerprint, for a result that a fork was given.
ANY_ARGUMENTS = "*"


class JournalModel(BaseModel):
    """Refuses an unknown field, which a later release wrote and this one would leave out of its next snapshot."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class LostType(JournalModel):
    """A part of a result whose type JSON does not keep, and the return annotation did not give back."""

    path: list[str | int]
    name: str
    is_subclass: bool = False  # Of the JSON type that it is stored as.
    zone: str | None = None  # Of a datetime, whose JSON form has only an offset.


class RecordedResult(JournalModel):
    value: Any = None  # The whole result.
    declared: Any = None  # The part that the return annotation reads, if it cannot read the whole.
    lost_types: list[LostType] = Field(default_factory=list)


class EffectEntry(RecordedResult):
    id: str  # Of the first intent.
    arguments: str  # Their fingerprint.
    key: str
    since: int
    inherited: bool = False  # An earlier opening started it, and recorded no result.
    in_flight_until: int = 0  # Until then, a dead owner's call may yet reach the provider.
    held: bool = False  # Only a person may resolve its doubt.
    in_review: bool = False  # A person was asked, and the code may still resolve the doubt first.
    outcome: Outcome | None = None
    is_model: bool = False  # It was given chat messages, so its result is no evidence.
    settled: bool = False  # The outcome is a person's account, which the effect's own result outranks.
    is_offloaded: bool = False  # Its result is only in the run's records. The rest stays while the effect is unseen.
    asked: Any = None  # What a tool's function asked of its turn, as an `Asked`, until a turn that has it is saved.

    @property
    def has_final_result(self) -> bool:
        return self.outcome in (Outcome.APPLIED, Outcome.REJECTED) and not (self.settled or self.is_offloaded)

    def without_result(self) -> Self:
        return self.model_copy(update={"value": None, "declared": None, "lost_types": [], "is_offloaded": True})


class CallIdentity(JournalModel):
    """What tells that two effects with different names are the same call."""

    function: str | None = None  # Unknown if an agent on the HTTP API does not name it.
    call: str  # A fingerprint of the arguments, with any that the function has bound.


class ClaimEntry(JournalModel):
    field: str
    value: Any  # The reviewer's, once the claim is overridden.
    fingerprint: str  # Of the value as claimed, with its confidence and evidence.
    outcome: Outcome | None = None
    reasons: list[str] = Field(default_factory=list)
    policy: str | None = None
    threshold: float | None = None  # These three are set under an error budget.
    threshold_id: str | None = None
    reviews_needed: int | None = None
    sampled: bool = False  # Committed, and still to be checked by a person.
    refused: str | None = None  # The `likeness` of the value that a reviewer overrode.
    must_be_reviewed: bool = False  # The gate will send it to review, whatever its confidence.
    follows: bool = True  # Whether its opening had already claimed this field.
    place: Place | None = None


class RequestEntry(JournalModel):
    """A proposal or a handoff: something asked of a person."""

    id: str
    fingerprint: str  # Of the action, or of the queue.
    wording: str | None = None  # The fingerprint of a handoff's summary, or of the conclusion if there is no action.
    value: Any = None
    due: int | None = None
    outcome: Outcome | None = None
    reviewer: str | None = None
    note: str | None = None
    run_ended: bool = False  # If it has no outcome, it was withdrawn.
    place: Place | None = None
    passed: bool = True  # False for a handoff until an opening ends in good order.
    interrupted: bool = False  # Its opening was cut off, so a later opening may be a resume of that one.


class Inbox(JournalModel):
    """The values of one signal."""

    ids: set[str] = Field(default_factory=set)
    ids_offloaded: int = 0
    values: dict[int, Any] = Field(default_factory=dict)  # By order of arrival. Consumed values are removed.
    sent_at: dict[int, int] = Field(default_factory=dict)
    taken: int = 0
    waits_ended: int = 0

    @property
    def arrived(self) -> int:
        return self.ids_offloaded + len(self.ids)
