"""Each takes one safeguard out of the product, by patching the process that it runs in."""

import importlib
import sys
from unittest.mock import patch

MUTANT_VARIABLE = "CHAOS_MUTANT"


def no_fence():
    """An opener acquires the lease and reads the head, and writes nothing to shut the last writer out."""
    from safepoint.core.engine.writer_state import WriterState
    from safepoint.sdk.chain.opening import Opening
    from safepoint.sdk.chain.writer import Writer

    async def enter(self, lease, reader, cursor, deadline):
        state = WriterState.at(cursor)
        loaded = self._admit(state)
        cursor.clear()
        return Writer(self.backend, self.background, self.ref, lease, state), loaded

    patch.object(Opening, "_fence", enter).start()


def no_parent_rule():
    """Every fold accepts a chain record, whatever its parent."""
    from safepoint.core.log.fold import Rejection, rejection

    def lenient(head, header):
        why = rejection(head, header)
        return None if why is Rejection.STALE_PARENT else why

    importlib.import_module("safepoint.pipeline.consumers")
    for name, module in list(sys.modules.items()):
        if name.startswith("safepoint.") and vars(module).get("rejection") is rejection:
            patch.object(module, "rejection", lenient).start()


def no_transactional_offsets():
    """The persister goes by its consumer group's position, and not by the offsets stored with the rows."""
    from safepoint.pipeline.persister import handler
    from safepoint.pipeline.persister.consumer import PersisterConsumer

    def whatever_came(messages, stored):
        ends = {(each.topic, each.partition): each.offset + 1 for each in messages}
        return {partition: (stored[partition], end) for partition, end in ends.items()}

    move = PersisterConsumer._move_to_stored

    async def stay(self, partition, position, stored):
        await move(self, partition, position, position)

    patch.object(handler, "_next_ranges", whatever_came).start()
    patch.object(PersisterConsumer, "_move_to_stored", stay).start()


def no_read_back():
    """The gateway answers once Kafka has a record, and does not look whether the log's rules accepted it."""
    from safepoint.core.engine.lease import NEXT, UNREACHABLE, Next, Phase

    patch.dict(NEXT, {(Phase.REMOTE, UNREACHABLE): Next.CONFIRM}).start()


def no_forwarding():
    """A run that finishes leaves its waiting messages behind."""
    from safepoint.core.conversation.history import History

    patch.object(History, "to_forward", []).start()


def no_unseen_rule():
    """A call of a tool takes no notice of the tool's earlier actions."""
    patch("safepoint.core.engine.tools.earlier_action", lambda *_: None).start()


def no_changed_arguments():
    """An approved call is made with the model's arguments, though the reviewer changed them."""

    def as_asked(journal, key):
        return journal.conversation.actions[key].arguments

    patch("safepoint.sdk.conversation.actions.arguments_of", as_asked).start()


def no_idle_ending():
    """A conversation with nothing to do rests for ever."""
    from safepoint.core.engine import turns

    next_step = turns.next_step

    def never_idle(*arguments):
        step = next_step(*arguments)
        return turns.Rest(None) if isinstance(step, turns.End) and step.cause == "idle" else step

    patch.object(turns, "next_step", never_idle).start()


def no_new_session():
    """A process keeps its read-only sessions with Postgres."""
    import asyncpg

    from safepoint.adapters.postgres.pool import Pool

    patch.object(asyncpg, "ReadOnlySQLTransactionError", type("Never", (Exception,), {})).start()
    patch.object(Pool, "end_idle_sessions", lambda _: None).start()
    patch.object(Pool, "_move_to", lambda *_: None).start()


def no_upload_bound():
    """The gateway keeps every unfinished upload, for as long as it takes."""
    from safepoint.pipeline.runtime.uploads import Uploads

    patch.object(Uploads, "__call__", lambda self, *request: self._app(*request)).start()


def no_revocation():
    """The gateway takes no notice of a revocation."""
    from safepoint.core.access.ledger import Ledger

    patch.object(Ledger, "is_revoked", lambda *_: False).start()


MUTANTS = {
    "no-fence": no_fence,
    "no-parent-rule": no_parent_rule,
    "no-transactional-offsets": no_transactional_offsets,
    "no-read-back": no_read_back,
    "no-forwarding": no_forwarding,
    "no-unseen-rule": no_unseen_rule,
    "no-changed-arguments": no_changed_arguments,
    "no-idle-ending": no_idle_ending,
    "no-new-session": no_new_session,
    "no-upload-bound": no_upload_bound,
    "no-revocation": no_revocation,
}
