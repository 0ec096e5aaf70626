"""Every error that safepoint raises. Its `code` is its name in snake case, and its message has no customer content."""

from typing import Any, ClassVar


class SafepointError(Exception):
    """The base of every safepoint error."""

    code: ClassVar[str] = "safepoint_error"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:  # A user's subclass keeps the code of the error that it extends.
            cls.code = "".join(f"_{each.lower()}" if each.isupper() else each for each in cls.__name__)[1:]

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with the message, which fails for those that take other arguments.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ConfigError(SafepointError):
    """A setting, the policy file, a service or the local stack needs attention."""


class KeyMissing(ConfigError):
    """Content is encrypted with a key that this process lacks, or has wrong. Nothing is lost."""


class InvalidArgument(SafepointError, ValueError):
    """An id, name or option was refused. Nothing was written."""


class UnstorableValue(InvalidArgument):
    """The value at `path` would not come back equal. Nothing was written."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"Cannot store {path}: {why}. Nothing was written.")
        self.path = path


class StateTooLarge(SafepointError):
    """A record would pass the size limit. Nothing was written. Store a reference to a large value instead."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(
            f"This record needs {size:,} bytes and the limit is {limit:,}. Nothing was written. "
            "Keep large values in object storage and store a reference to them."
        )
        self.size = size
        self.limit = limit


class StateMismatch(SafepointError):
    """The stored state does not fit the model or version that the code asked for. Add a `version` and a `migrate`."""


class ContractViolation(SafepointError):
    """The run does not meet this event's contract at `path`. Nothing was written."""

    def __init__(self, event: str, path: str, why: str) -> None:
        super().__init__(f"The contract of {event!r} is not met at {path}: {why}. Nothing was written.")
        self.event = event
        self.path = path


class Unavailable(SafepointError):
    """A server did not answer in time. If this ended a write, its outcome is unknown. Make the same call again."""


class LogGap(Unavailable):
    """Postgres and the log no longer meet, so a history may not be whole. Follow docs/operations/recovery.md."""


class BadRecord(SafepointError):
    """Bytes on a topic or in Postgres that are not a record this version can read. The message says why."""


class NotFound(SafepointError, LookupError):
    """No such run, checkpoint, review, effect, agent or dead letter."""


class RunNotFound(NotFound):
    """No run has this id in this tenant."""


class RunBusy(SafepointError):
    """Something else is using the run: a live owner, another step, or an effect that is still running. Try again."""


class RunExists(SafepointError):
    """The run was expected to be new, or was started with another agent or input."""


class RunFinished(SafepointError):
    """The run has ended. `status` says how, and `result` holds its result or the reason it failed."""

    def __init__(self, run_id: str, status: str, result: Any = None) -> None:
        super().__init__(f"Run {run_id!r} has ended as {status}. Read its result, or start a run with another id.")
        self.status = status
        self.result = result


class RunClosed(SafepointError):
    """The run was used after its block ended, or after its worker let go of it."""


class RunErased(SafepointError):
    """The run's content is gone: it was erased, purged or deleted, or lost with Kafka's data."""


class OnHold(SafepointError):
    """A legal hold forbids removing this. Nothing was removed."""


class CustomerMismatch(SafepointError):
    """The run belongs to another customer."""


class LeaseLost(SafepointError):
    """Another writer took the run. Nothing more from this one counts. Stop, or open the run again."""


class DuplicateStep(SafepointError):
    """One name was used for two steps, or two sleeps, in one opening. Give each its own name."""


class StepConflict(SafepointError):
    """A step that is done was called again with other arguments. Nothing ran. Give each step its own name."""


class WaitRepeated(SafepointError):
    """A resumed agent came back to a `wait_for` whose value it has already stored. Put that wait in a step."""


class SignalConflict(SafepointError):
    """A signal's id was used again with another value, which was not delivered. Give each signal its own id."""


class MessageConflict(SafepointError):
    """A message's id was used again with other content, which was not accepted. Give each message its own id."""


class MessageTooLarge(InvalidArgument):
    """The message is over the size limit, and was not accepted. Send a link to its attachment instead."""


class ConversationFull(SafepointError):
    """Too many messages are waiting, or the transcript is at its limit. The message was not accepted."""


class OutsideTurn(SafepointError):
    """A tool, `current_turn` or a turn's method was called where no turn is running. Nothing ran."""


class EffectConflict(SafepointError):
    """An effect's name was used again with other arguments. Give each effect its own name."""


class EffectUnseen(SafepointError):
    """The call was not made: the effect `name` of the same function was applied, and no code has seen its `result`."""

    def __init__(self, refused: str, name: str, result: Any) -> None:
        super().__init__(
            f"Effect {refused!r} was not started. The earlier effect {name!r} may be the same action: it was applied, "
            "and its result never reached the code. This error has it, in `result`. "
            "If the new effect is still wanted, catch this error and call it again."
        )
        self.name = name
        self.result = result


class EffectRejected(SafepointError):
    """Raise this from an effect when the provider said no. It is recorded, and raised again on every later call."""


class EffectInDoubt(SafepointError):
    """The effects in `names` may or may not have happened. Call each again, or use `safepoint runs settle`."""

    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


class ForkIsInert(SafepointError):
    """A fork tried to touch the outside world. Give the effect a result, or fork with `live=True`."""


class ProposalConflict(SafepointError):
    """A proposal's name was used again with another action, or another conclusion if it has no action."""


class HandoffConflict(SafepointError):
    """A handoff's name was used again, with another summary, after its hand-back. Give each its own name."""


class AssessmentRequired(SafepointError):
    """A reviewer tried to decide before giving their own assessment."""


class AlreadyDecided(SafepointError):
    """The review or effect was closed first, by someone or something else."""


class ResultPending(SafepointError, TimeoutError):
    """The run had not ended by the deadline. It carries on."""
