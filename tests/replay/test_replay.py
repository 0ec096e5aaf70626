"""Conversations are recorded in a world, and replayed through the same code and through changed code."""

import asyncio
import concurrent.futures
import json

import pytest
from pydantic import BaseModel

from safepoint import ConfigError, Evidence, InvalidArgument, OutsideTurn, Policy, Safepoint, current_turn
from safepoint.adapters import servers
from safepoint.core.ports import Topic
from safepoint.replay import Tokens, replay_runs
from safepoint.sdk.client import setup_of
from safepoint.testing import assert_replays_same
from tests.conversations.desk import Bank, Chat, decide
from tests.support.exported import differences, exported
from tests.support.waiting import until

both_ways = pytest.mark.parametrize("recorded", [False, True], ids=["afresh", "recorded"])


def new_client(**options):
    return Safepoint(policy=Policy(**options))


class Desk:
    """An agent whose model refunds each amount in the customer's message."""

    def __init__(self, sp, *, says="Your refund is {}.", scale=1, before=None, **tool):
        self.sp, self.bank, self.asked = sp, Bank(), 0
        refund = sp.tool(**tool)(self.bank.refund)

        async def ask_model(transcript):
            self.asked += 1
            current_turn().usage(model="small", input_tokens=10, output_tokens=2)
            text = transcript[-1]["content"]
            if transcript[-1]["role"] == "tool":
                return {"content": says.format(text.partition(":")[0])}
            amounts = [int(word) * scale for word in text.split() if word.isdigit()] if scale else []
            return {"amounts": amounts} if amounts else {"content": f"This is message {len(transcript)}."}

        @sp.conversation("support")
        async def support(turn):
            if before:
                await before(turn)
            while "content" not in (answer := await turn.call(ask_model, turn.transcript)):
                await asyncio.gather(*(refund("A-17", amount) for amount in answer["amounts"]))
            return answer["content"]


async def talk(world, *conversations):
    for number, messages in enumerate(conversations):
        chat = Chat(world.sp, f"chat-{number}")
        for message in messages:
            await chat.say(message)
    return await exported(world)


async def replay_same(sp, runs, **options):
    report = await assert_replays_same(sp, runs, timeout=20, **options)
    assert (report.same, report.reworded) == (len(runs), 0), report.runs
    return report


@both_ways
async def test_unchanged_code_gives_no_difference_and_runs_no_tool(world, recorded):
    Desk(world.sp)
    runs = await talk(world, ["hello", "refund 40 40 60", "thanks", "refund 40"], ["refund 5"])

    desk = Desk(new_client())
    report = await replay_same(desk.sp, runs, recorded=recorded)

    assert (desk.bank.paid, desk.asked, report.turns) == ([], 0 if recorded else 8, 5)
    assert (report.recorded_tokens, report.new_tokens) == (Tokens(80, 16), Tokens() if recorded else Tokens(80, 16))


async def test_new_wording_is_shown_and_is_no_difference(world):
    Desk(world.sp)
    runs = await talk(world, ["refund 40"], ["hello"])

    report = await assert_replays_same(Desk(new_client(), says="It is {}!").sp, runs)

    ((turn,),) = [run.turns for run in report.runs]
    assert (report.same, report.reworded) == (2, 1)
    assert (turn.recorded_reply, turn.new_reply) == ("Your refund is applied.", "It is applied!")


CALL = 'tool refund {"order":"A-17","amount":%s}'


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"scale": 2}, f"changed: {CALL % 60.0} (made) is now {CALL % 120.0} (made)"),
        ({"scale": 0}, f"missing: {CALL % 60.0} (made)"),
        (
            {"approve": lambda amount: amount > 50},
            f"changed: {CALL % 60.0} (made) is now {CALL % 60.0} (approval asked)",
        ),
        (
            {"requires": ["facts.id"]},
            f"changed: {CALL % 60.0} (made) is now {CALL % 60.0} (refused for a missing fact)",
        ),
    ],
)
async def test_a_changed_action_is_a_difference_in_its_own_turn_only(world, change, expected):
    Desk(world.sp)
    runs = await talk(world, ["hello", "refund 60", "thanks"], ["hello"])

    desk = Desk(new_client(), **change)
    report = await replay_runs(desk.sp, runs)

    assert (report.same, report.different, report.passed, desk.bank.paid) == (1, 1, False, [])
    assert differences(report) == [expected]
    assert [turn.is_reworded for turn in report.runs[0].turns] == [False, True, False]


@both_ways
async def test_an_approval_and_its_decision_replay_and_a_dropped_rule_shows(world, recorded):
    Desk(world.sp, approve=lambda amount: amount > 50)
    await talk(world, ["refund 60", "any news?"], ["refund 5"])
    await world.settle()
    await decide(world.sp)
    runs, results = await exported(world), []

    same = await replay_runs(world.sp, runs, recorded=recorded, on_run=results.append)
    changed = await replay_runs((desk := Desk(new_client())).sp, runs, recorded=recorded)

    (decision,) = [turn for run in results for turn in run.turns if turn.event]
    assert (same.same, decision.new_reply) == (2, "Your refund is applied.")
    assert (changed.same, desk.bank.paid) == (1, [])
    assert differences(changed) == [f"changed: {CALL % 60.0} (approval asked) is now {CALL % 60.0} (made)"]


@both_ways
async def test_a_barge_in_a_kill_and_a_doubt_give_no_difference(world, recorded):
    looked_up = []
    desk, chat = Desk(world.sp, look_up=lambda key: looked_up.append(key) or 1 / 0), Chat(world.sp)
    desk.bank.answers.clear()
    await chat.say("refund 40", wait=0)
    await desk.bank.reached.wait()
    await chat.interrupt()
    await chat.say("refund 45", wait=0)
    await world.settle()
    desk.bank.answers.set()
    await world.settle()
    desk.bank.answers.clear()
    await chat.say("refund 70", wait=0)
    await until(lambda: 70 in desk.bank.paid)
    await world.crash()
    await world.advance(120)
    await chat.say("refund 80")
    runs, results, before = await exported(world), [], (desk.bank.paid, len(looked_up))

    await replay_same(world.sp, runs, recorded=recorded)
    changed = await replay_runs(Desk(new_client(), approve=True).sp, runs, recorded=recorded, on_run=results.append)

    assert (desk.bank.paid, len(looked_up)) == before
    assert [(turn.ended, [each.treatment for each in turn.recorded_actions]) for turn in results[0].turns] == [
        ("interrupted", ["made"]),
        ("answered", ["told of an earlier call"]),
        ("answered", ["made"]),
        ("answered", ["blocked by a doubt"]),
    ]
    assert [len(turn.differences) for turn in changed.runs[0].turns] == [1, 0, 1, 0]


@both_ways
async def test_a_turn_that_failed_is_compared_only_as_far_as_it_went(world, recorded):
    is_down, refund = True, world.sp.tool(Bank().refund)

    @world.sp.conversation("support", attempts=2)
    async def support(turn):
        if turn.message != "hello":
            await refund("A-17", 5)
            if is_down:
                raise ConnectionError
            await refund("A-17", 6)
        return "Done."

    runs = await talk(world, ["hello", "refund"])
    await replay_same(world.sp, runs, recorded=recorded)
    is_down = False
    await replay_same(world.sp, runs, recorded=recorded)


def claiming(sp, confidence=0.95, queue="billing"):
    refund = sp.tool(requires=["facts.amount"])(Bank().refund)

    @sp.conversation("support")
    async def support(turn):
        if turn.event:
            if turn.event.kind == "signal":
                await turn.finish({"by": turn.event.value}, outcome="resolved")
            return f"{turn.event.kind} with {dict(turn.facts)}"
        await turn.identify("c-1")
        await refund("A-17", 1)
        said = [Evidence(source="transcript", excerpt="it cost 49")]
        verdict = await turn.claim("amount", 49, confidence=confidence, evidence=said)
        turn.set_timer("nudge", 30)
        await turn.handoff(queue, f"Written at {id(turn)}")
        return f"{verdict.status}, {(await refund('A-17', 49)).status}"

    return sp


async def test_facts_handoffs_timers_signals_and_the_ending_are_compared(world):
    reply = await Chat(claiming(world.sp)).say("Hello, it cost 49 euros")
    await world.advance(31)
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.hand_back(review.id, "ok", reviewer="supervisor")
    await world.settle()
    await world.sp.signal(reply.run, "paid", "bank")
    runs = await exported(world)

    assert reply.value == "committed, applied"
    assert (await replay_same(claiming(new_client(), confidence=0.9), runs)).turns == 4
    for sp in (claiming(new_client(), 0.5), claiming(new_client(gate={"threshold": 0.99}))):
        assert differences(await replay_runs(sp, runs)) == [
            "changed: claim amount 49 (committed) is now claim amount 49 (queued_for_review)"
        ]
    assert differences(await replay_runs(claiming(new_client(), queue="sales"), runs)) == [
        "added: handoff sales",
        "missing: handoff billing",
    ]
    assert {
        "missing: timer nudge (set)",
        'missing: identify "c-1"',
        'missing: finish {"result":{"by":"bank"},"outcome":"resolved"}',
    } <= set(differences(await replay_runs(Desk(new_client(), scale=0).sp, runs)))


async def test_what_a_tool_asked_of_the_turn_is_not_missed(world):
    ran = []

    @world.sp.tool(read_only=True)
    async def verify() -> str:
        ran.append("verify")
        await current_turn().identify("c-1")
        await current_turn().claim("pin", 7, confidence=1, evidence=[Evidence(source="transcript", excerpt="pin 7")])
        return "ok"

    @world.sp.tool
    async def transfer() -> None:
        ran.append("transfer")
        await current_turn().handoff("billing", "Over to you.")
        await current_turn().finish()

    @world.sp.conversation("support")
    async def support(turn):
        await asyncio.to_thread(asyncio.run_coroutine_threadsafe(verify(), asyncio.get_running_loop()).result)
        await asyncio.create_task(transfer())
        return f"{turn.customer} {dict(turn.facts)}"

    await replay_same(world.sp, await talk(world, ["my pin 7"]))
    assert ran == ["verify", "transfer"]


async def test_a_request_that_has_the_name_of_a_tools_own_is_still_compared(world):
    def agent(sp, intent, outcome=None):
        evidence = [Evidence(source="transcript", excerpt="card")]

        @sp.tool
        async def close() -> None:
            await current_turn().claim("intent", "close", confidence=1, evidence=evidence)
            await current_turn().finish(outcome="resolved")

        @sp.conversation("support")
        async def support(turn):
            await turn.claim("intent", intent, confidence=1, evidence=evidence)
            await close()
            if outcome:
                await turn.finish(outcome=outcome)

        return sp

    agent(world.sp, "lost")
    runs = await talk(world, ["my card"])

    await replay_same(agent(new_client(), "lost"), runs)
    assert differences(await replay_runs(agent(new_client(), "stolen", "fraud"), runs)) == [
        'added: claim intent "stolen" (committed)',
        'added: finish {"outcome":"fraud"}',
    ]


async def test_each_turn_starts_from_its_recorded_state_migrated_and_its_recorded_context(world):
    @world.sp.conversation("support")
    async def support(turn):
        turn.state["seen"] = turn.state.get("seen", 0) + 1
        return f"{turn.state['seen']} {turn.customer} {(await turn.context()).profile['tier']}"

    chat = Chat(world.sp)
    for tier in ("silver", "silver", "gold"):
        await world.sp.profiles.put("c-1", {"tier": tier})
        await world.settle()
        await chat.say("hello", customer="c-1")
    runs = await exported(world)

    class State(BaseModel):
        count: int = 0

    async def newer(turn):
        reply, turn.state.count = turn.state.count + 1, 1000
        return f"{reply} {turn.customer} {(await turn.context()).profile['tier']}"

    migrating, forgetful = new_client(), new_client()
    migrating.conversation("support", state=State, version=2, migrate=lambda old: {"count": old["seen"]})(newer)
    forgetful.conversation("support", state=State, version=2)(newer)

    await replay_same(migrating, runs)
    assert [each.count("Pass a `migrate=`") for each in differences(await replay_runs(forgetful, runs))] == [1, 1]
    assert "".join(runs[0].records).count('"tier"') == 2  # An unchanged context is not stored again.


async def test_a_recorded_failure_is_raised_again_and_a_call_with_no_record_is_never_made(world):
    class Overloaded(Exception):
        def __init__(self, status):
            super().__init__(status)

    made = []

    async def large():
        made.append("large")
        raise Overloaded(529)

    async def small():
        made.append("small")
        return "From the small model."

    async def support(turn):
        try:
            return await turn.call(large)
        except Overloaded:
            return await turn.call(small)

    async def twice(turn):
        return await turn.call(small) + await turn.call(small)

    world.sp.conversation("support")(support)
    (changed := new_client()).conversation("support")(twice)
    runs = await talk(world, ["hello"])

    await replay_same(world.sp, runs, recorded=True)
    ((turn,),) = [run.turns for run in (await replay_runs(changed, runs, recorded=True)).runs]
    assert ([each.kind for each in turn.differences], made) == (["unrecorded_call"], ["large", "small"])


async def test_a_handler_that_raises_hangs_or_loops_is_a_difference(world):
    Desk(world.sp)
    runs, sp = await talk(world, ["raise", "hang", "loop", "exit"]), new_client()
    refund = sp.tool(Bank().refund)

    @sp.conversation("support")
    async def support(turn):
        while turn.message == "loop":
            await refund("A-17", 1)
        if turn.message == "hang":
            await asyncio.Event().wait()
        raise SystemExit if turn.message == "exit" else KeyError("\x1b[2Jprompt")

    replaying = asyncio.ensure_future(replay_runs(sp, runs, timeout=600))
    await world.advance(601)
    report = await replaying

    kinds = [{each.kind for each in turn.differences} for turn in report.runs[0].turns]
    assert kinds == [{"raised"}, {"timed_out"}, {"added"}, {"raised"}]
    assert "the handler raised KeyError" in str(report)


async def test_a_replay_writes_nothing_through_a_connected_client(world):
    sp = world.sp

    async def reach_out(turn):
        if turn.message == "reach":
            async with sp:
                await sp.send("support", "other", "refund 9", message_id=str(id(turn)))
                await asyncio.create_task(sp.signal(turn.run, "ping"))
                await sp.profiles.put("c-1", {"seen": id(turn)})
                await sp.interrupt("support", "other")
                turn.emit("One moment.")

    desk = Desk(sp, before=reach_out)
    runs = await talk(world, ["reach"])
    log = setup_of(sp).connected().backend.log
    before = [await log.ends(topic) for topic in Topic]

    await replay_same(sp, runs)

    await world.settle()
    assert ([await log.ends(topic) for topic in Topic], desk.bank.paid) == (before, [9])


async def test_a_handler_can_neither_open_a_run_nor_connect_from_a_bare_thread(world, monkeypatch):
    monkeypatch.setattr(servers, "server_backend", lambda *_, **__: 1 / 0)
    Desk(world.sp)
    runs, sp, errors = await talk(world, ["hello"]), new_client(), []
    refund = sp.tool((bank := Bank()).refund)

    @sp.conversation("support")
    async def support(turn):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for work in (sp.__aenter__(), refund("A-17", 1)):
                errors.append(type(pool.submit(asyncio.run, work).exception()))
            loop = asyncio.get_running_loop()
            sent_back = pool.submit(asyncio.run_coroutine_threadsafe, sp.__aenter__(), loop).result()
            errors.append(type((await asyncio.gather(asyncio.wrap_future(sent_back), return_exceptions=True))[0]))
        async with sp.run("ledger"):
            pass

    (difference,) = differences(await replay_runs(sp, runs))
    assert ("cannot open another run" in difference, bank.paid) == (True, [])
    assert errors == [ConfigError, OutsideTurn, ConfigError]


async def test_runs_that_cannot_be_replayed_are_named_and_never_pass(world):
    async with world.sp.run("back-office") as run:
        await run.checkpoint("started")

    @world.sp.conversation("billing")
    async def billing(turn):
        return "Hello."

    await world.sp.send("billing", "chat-1", "hello", message_id="m1")
    runs, sp = await exported(world), Desk(new_client()).sp
    runs.append(runs[-1].model_copy(update={"withheld": True, "records": []}))

    report = await replay_runs(sp, runs)

    assert (report.same, report.skipped, report.passed) == (0, 3, False)
    assert "back-office: skipped, as it is not a conversation" in str(report)
    assert "this code has no conversation named 'billing'" in report.skip_reasons
    with pytest.raises(AssertionError, match="No run could be replayed"):
        await assert_replays_same(sp, runs)


async def test_a_replay_that_skips_most_conversations_does_not_pass(world):
    @world.sp.conversation("billing")
    async def billing(turn):
        return "Hello."

    Desk(world.sp)
    for name in "ab":
        async with world.sp.run(name) as run:  # No change of a handler can affect it.
            await run.checkpoint("started")
    await world.sp.send("billing", "chat-1", "hello", message_id="m1")
    assert (await assert_replays_same(Desk(new_client()).sp, await talk(world, ["hello"]))).skipped == 3

    await world.sp.send("billing", "chat-2", "hello", message_id="m1")
    with pytest.raises(AssertionError, match="Most conversations were skipped"):
        await assert_replays_same(Desk(new_client()).sp, await exported(world))


async def test_turns_run_side_by_side_up_to_the_limit_and_runs_are_read_as_needed(world):
    Desk(world.sp)
    (run,), sp = await talk(world, ["a", "b", "c", "d"]), new_client()
    running, read, progress, go_on = [], [], [], asyncio.Event()

    @sp.conversation("support")
    async def support(turn):
        running.append(turn.number)
        await go_on.wait()

    def stream():
        for number in range(5):
            read.append(number)
            yield run

    replaying = asyncio.ensure_future(
        replay_runs(sp, stream(), parallel=3, on_progress=lambda r: progress.append(r.turns))
    )
    await world.settle()
    assert (running, read) == ([1, 2, 3], [0])
    go_on.set()
    assert ((await replaying).same, set(progress)) == (5, set(range(1, 21)))


async def test_the_assertion_reads_a_file_and_shows_each_difference(world, tmp_path):
    Desk(world.sp)
    (run,), path = await talk(world, ["refund 60 \x1b[2J"]), tmp_path / "calls.jsonl"
    path.write_text(run.model_dump_json() + "\n")

    with pytest.raises(AssertionError) as failure:
        await assert_replays_same(sp := Desk(new_client(), approve=True).sp, path)

    assert str(failure.value).splitlines() == [
        "1 different, 0 same (0 reworded), 0 skipped. Turns replayed: 1.",
        "Tokens: 20 in and 4 out recorded; 20 in and 4 out new.",
        f"{run.id}: different",
        r"  Turn 1: refund 60 \x1b[2J",
        f"    changed: {CALL % 60.0} (made) is now {CALL % 60.0} (approval asked)",
        "    recorded reply: Your refund is applied.",
        "    new reply:      Your refund is awaiting_approval.",
    ]
    (turn,) = json.loads(json.dumps((await replay_runs(sp, [run])).to_json()))["runs"][0]["turns"]
    assert turn["differences"][0]["new"]["treatment"] == "approval asked"


@pytest.mark.parametrize("options", [{"parallel": 0}, {"timeout": 0}, {"runs": ["calls.jsonl"]}])
async def test_bad_arguments_are_refused(options):
    with pytest.raises(InvalidArgument):
        await replay_runs(Desk(new_client()).sp, **{"runs": []} | options)
