import json

import pytest

from safepoint import InvalidArgument, ResultPending
from tests.support.desk import Desk
from tests.support.pipeline import consumers
from tests.support.waiting import until
from tests.workers.hosting import command

SAID = "hello\x1b[2J\nagent"


async def test_a_conversation_is_read_reviewed_settled_and_audited(sp, settings):
    async def out(*arguments):
        return (await command(settings, *arguments)).out

    async def has_said(reply):
        return (await sp.transcript(run))[-1]["content"] == reply

    desk = Desk(sp)
    async with consumers(settings, "persister"):
        run = (await desk.say(SAID, labels={"channel": "sms"})).run
        with pytest.raises(ResultPending, match="when it goes idle") as pending:
            await sp.result(run, wait=0)
        assert "worker" not in str(pending.value)
        for amount in ([100, 50], [100, 60]):
            await desk.say({"refund": amount})
        _, review = await sp.reviews.list()
        shown = await out("reviews", "show", review.id)
        assert "    You said hello\\x1b[2J\n    agent\n" in shown and "refund 1" not in shown
        assessed = await out("reviews", "assess", review.id, "Owed", "--reviewer", "desk-1")
        assert '"amount":160.0' in assessed and "a number" in assessed and "a number" not in shown
        with pytest.raises(InvalidArgument, match="cannot be called with this"):
            await out("reviews", "decide", review.id, "override", "--reviewer", "desk-1", "--value=1", "--note=Less")
        desk.bank.error = TimeoutError()
        await out("reviews", "decide", review.id, "approve", "--reviewer", "desk-1")
        await until(lambda: has_said("refund: in_doubt"))
        assert "refund#2" in await out("runs", "list", "--in-doubt")
        await out("runs", "settle", run, "refund#2", "applied", "--result", '{"refunded": 160}')
        await until(lambda: has_said("refund: applied"))
        (other,) = await sp.reviews.list()
        await sp.reviews.assess(other.id, "Not owed", reviewer="desk-2")
        await out("reviews", "decide", other.id, "refuse", "--reviewer", "desk-2", "--note", "Paid already")
        await sp.end_conversation("support", desk.id)
        await sp.result(run)

        for text in (await out("runs", "list"), await out("runs", "show", run)):
            assert "completed (left)" in text and "channel=sms" in text
        assert "`safepoint runs transcript`" in text
        transcript = await out("runs", "transcript", run)
        assert transcript.startswith("customer\n    hello\\x1b[2J\n    agent\nagent\n")
        assert 'tool:refund\n    Called with {"order":"A1","amount":160.0}\n    applied: A person' in transcript
        assert json.loads(await out("runs", "transcript", run, "--json")) == await sp.transcript(run)

        rows = [json.loads(line) for line in (await out("audit", "--run", run)).splitlines()]
        assert [(each["name"], each["outcome"], each["actor"]) for each in rows if each["kind"] == "decision"][::2] == [
            ("refund#2", "approved", "desk-1"),
            ("refund#1", "refused", "desk-2"),
        ]
        assert {each["role"] for each in rows if each["event"] in ("message_received", "end_requested")} == {"client"}
