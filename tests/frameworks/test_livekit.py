"""What LiveKit adds to the shared scenarios: its tools, handoffs, tasks, preemptive replies and jobs."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from livekit.agents import Agent, AgentTask, RunContext, StopResponse, ToolError, function_tool, llm
from livekit.agents.testing import fake_job_context

from safepoint import InvalidArgument, Safepoint
from safepoint.integrations.livekit import attach, current_call
from safepoint.sdk.client import setup_of
from tests.conversations.desk import answers, decide, said
from tests.frameworks.livekit_driver import Driver
from tests.frameworks.livekit_line import Line
from tests.frameworks.model import PAUSE, STORY_START, Call, ScriptedModel, support_script, text_of
from tests.frameworks.test_scenarios import ask_for_a_refund_that_hangs, eventually, hears, transcript
from tests.support.pipeline import python
from tests.support.waiting import until


def script(shown):
    """Also greet, and call the tool that follows the word "use"."""
    last = shown[-1]
    if last["role"] == "system":
        return ["Hello."]
    if last["role"] == "user" and text_of(last).startswith("use "):
        return [Call(text_of(last).split()[1])]
    return support_script(shown)


@pytest.fixture
async def ring(world, model, bank):
    """Return a function that starts a call. `agent` makes its agent, again for each call after a crash."""
    model.script, callers = script, []

    async def start(agent=None, *, tools=(), customer="c-1"):
        callers.append(caller := Driver(world, model, tools))
        caller.customer, caller.agent = customer, agent or caller.agent
        await caller.start()
        return caller

    yield start
    bank.answers.set()
    model.goes_on.set()
    for each in callers:
        await each.close()


def tool_answers(model):
    return [text_of(each) for each in model.shown[-1] if each["role"] == "tool"]


def plain_refund(bank):
    async def refund(order: str, amount: float) -> str:
        bank.requests.append((None, amount))
        bank.reached.set()
        await bank.answers.wait()
        if bank.error:
            raise bank.error
        return "paid"

    return refund


# --- Tools ---


async def test_a_method_gets_its_agent_and_context_and_the_model_sees_neither(world, ring):
    class Support(Agent):
        @function_tool
        @world.sp.tool
        async def refund(self, context: RunContext, order: str, amount: float) -> list:
            """Refund an order."""
            return [self.instructions, context.function_call.name, current_call().customer]

    caller = await ring(lambda: Support(instructions="Be brief."))
    await caller.say("refund 40")
    await hears(caller, "Your refund is applied.")

    _, call, answer, _ = await transcript(world)
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"order": "A-17", "amount": 40}
    assert answer["content"].endswith('["Be brief.","refund","c-1"]')
    (offered,) = caller.lines[0].model.offered[0]
    assert list(offered["function"]["parameters"]["properties"]) == ["order", "amount"]


async def test_a_method_that_is_approved_after_the_call_is_made_and_the_next_call_knows(world, ring, bank, model):
    class Support(Agent):
        @function_tool
        @world.sp.tool(approve=True)
        async def refund(self, context: RunContext, order: str, amount: float) -> dict:
            return await bank.refund(order, amount)

    caller = await ring(lambda: Support(instructions=""))
    await caller.say("refund 400")
    await hears(caller, "Your refund is awaiting approval.")
    await caller.close()
    await decide(world.sp)
    await eventually(world, lambda: bank.paid == [400])

    caller = await ring(lambda: Support(instructions=""))
    await caller.say("hello")
    await hears(caller, "You said hello.")
    assert [each.partition(":")[0] for each in tool_answers(model)] == ["awaiting_approval", "applied"]


async def test_a_tool_that_needs_approval_and_its_context_is_refused_at_the_start(world, model):
    call = await attach(world.sp, "support", (line := Line(model)).session)

    class Support(Agent):
        @function_tool
        @world.sp.tool(approve=True)
        async def refund(self, context: RunContext, order: str, amount: float) -> str:
            return (lambda: context.userdata)()

    with pytest.raises(InvalidArgument, match="nothing to pass as `context`"):
        await line.start(Support(instructions=""))
    with pytest.raises(InvalidArgument, match="nothing to pass as `context`"):
        line.session.update_agent(Support(instructions=""))
    with pytest.raises(InvalidArgument, match="nothing to pass as `context`"):
        await attach(world.sp, "support", Line(model).session)
    await line.session.aclose()
    await call.close()


@pytest.mark.parametrize(
    ("output", "told", "status"),
    [
        ({"open": True}, "{'open': True}", "applied"),
        (ToolError("No such shop."), "No such shop.", "rejected"),
        (llm.ToolResult("Noted.", reply_required=False), "Noted.", "applied"),
        (StopResponse(), "", "applied"),
        (KeyError("shop"), "in_doubt: It is not known", "in_doubt"),
    ],
    ids=["value", "ToolError", "no reply", "StopResponse", "exception"],
)
async def test_another_tool_is_recorded_and_answers_as_in_livekit(world, ring, model, output, told, status):
    async def hours() -> object:
        if isinstance(output, Exception):
            raise output
        return output

    caller = await ring(tools=[hours])
    await caller.say("use hours")
    await eventually(world, lambda: any(each.type == "function_call_output" for each in caller.session.history.items))
    await caller.say("thanks")
    await hears(caller, "You said thanks.")
    assert (tool_answers(model)[0].startswith(told), answers(await transcript(world))) == (True, [status])
    assert (len(model.shown) == 2) == isinstance(output, llm.ToolResult | StopResponse)


@pytest.mark.parametrize(("event", "heard", "reviews"), [("crash", "in doubt", 1), ("barge_in", "applied", 0)])
async def test_another_tool_is_not_run_again_unnoticed(world, ring, bank, event, heard, reviews):
    caller = await ring(tools=[plain_refund(bank)])
    await ask_for_a_refund_that_hangs(caller, bank)
    await getattr(caller, event)()
    bank.answers.set()
    await caller.repeat()
    await hears(caller, f"Your refund is {heard}.")
    assert (bank.paid, len(await world.sp.reviews.list())) == ([40], reviews)


async def test_tools_of_a_toolset_and_of_the_agents_own_node_are_recorded(world, ring, bank):
    @function_tool(raw_schema={"name": "hours", "parameters": {"type": "object", "properties": {}}})
    async def hours(raw_arguments: dict) -> str:
        return "nine to five"

    class Support(Agent):
        async def llm_node(self, chat_ctx, tools, model_settings):
            tools.append(hours)
            async for chunk in Agent.default.llm_node(self, chat_ctx, tools, model_settings):
                yield chunk

    payments = llm.Toolset(id="payments", tools=[function_tool(world.sp.tool(bank.refund), name="refund")])
    caller = await ring(lambda: Support(instructions="", tools=[payments]))
    await caller.say("refund 40")
    await hears(caller, "Your refund is applied.")
    await caller.say("use hours")
    await hears(caller, "nine to five")
    assert answers(await transcript(world)) == ["applied", "applied"]


async def test_a_tool_that_outlasts_livekits_wait_still_reaches_the_model(world, ring, bank, model):
    caller = await ring(tools=[world.sp.tool(bank.refund)])
    await ask_for_a_refund_that_hangs(caller, bank)
    await caller.say("are you there")
    await world.advance(6)
    await hears(caller, "You said are you there.")
    bank.answers.set()
    await world.settle()
    await caller.say("refund 40")
    await hears(caller, "Your refund is applied.")
    assert (bank.paid, [each.partition(":")[0] for each in tool_answers(model)]) == ([40], ["applied", "applied"])


async def test_a_second_refund_is_made_once_the_first_has_been_heard(world, ring, bank):
    caller = await ring(tools=[world.sp.tool(bank.refund)])
    for times in 1, 2:
        await caller.say("refund 40")
        await hears(caller, "Your refund is applied.", times)
        await world.settle()
    assert bank.paid == [40, 40]


async def test_a_tool_goes_on_after_the_caller_hangs_up_and_their_next_call_does_not_repeat_it(world, ring, bank):
    tools = [world.sp.tool(bank.refund)]
    caller = await ring(tools=tools)
    await ask_for_a_refund_that_hangs(caller, bank)
    caller.session.shutdown(drain=False)
    await world.settle()
    bank.answers.set()
    await caller.close()

    caller = await ring(tools=tools)
    await caller.say("refund 40")
    await hears(caller, "Your refund is applied.")
    assert bank.paid == [40]


# --- Speech ---


async def test_a_preemptive_reply_acts_only_in_the_turn_that_adopts_it(world, ring, bank, model):
    caller = await ring(tools=[world.sp.tool(bank.refund)])
    recognizer = caller.lines[0].recognizer
    recognizer.send("START_OF_SPEECH")
    for times, words in enumerate(["refund 4", "refund 40"], 1):
        recognizer.send("PREFLIGHT_TRANSCRIPT", words)
        await eventually(world, lambda times=times: len(model.shown) == times)
    await world.advance(1)
    assert (bank.paid, await transcript(world)) == ([], [])

    caller.lines[0].finish_saying("refund 40")
    await hears(caller, "Your refund is applied.")
    assert (bank.paid, len(model.shown)) == ([40], 3)
    assert [each["role"] for each in await transcript(world)] == ["user", "assistant", "tool", "assistant"]


async def test_a_preemptive_reply_that_lacked_the_earlier_call_makes_no_tool(world, ring, bank, model):
    tools = [world.sp.tool(bank.refund)]
    caller = await ring(tools=tools)
    await caller.say("refund 40")
    await hears(caller, "Your refund is applied.")
    await caller.close()

    caller = await ring(tools=tools, customer=None)
    caller.lines[0].recognizer.send("START_OF_SPEECH")
    caller.lines[0].recognizer.send("PREFLIGHT_TRANSCRIPT", "refund 40")
    await eventually(world, lambda: len(model.shown) == 3)
    await caller.call.identify("c-1")
    caller.lines[0].finish_saying("refund 40")
    await hears(caller, "Your refund is not started.")
    assert (bank.paid, tool_answers(model)[0].partition(":")[0]) == ([40], "applied")


@pytest.mark.parametrize("how", ["speaks", "types"])
async def test_words_that_were_heard_stay_in_the_turn_that_was_talked_over(world, ring, how):
    caller = await ring()
    await caller.say("tell a story")
    await hears(caller, STORY_START)
    if how == "speaks":
        await caller.say("stop")
    else:  # As LiveKit does for a room's text.
        caller.session.interrupt()
        caller.session.generate_reply(user_input="stop")
    await hears(caller, "You said stop.")
    assert [words for _, words in said(await transcript(world))] == [
        "tell a story",
        STORY_START,
        "stop",
        "You said stop.",
    ]


async def test_a_decision_waits_until_the_caller_has_been_answered(world, ring, bank):
    caller = await ring(tools=[world.sp.tool(approve=True)(bank.refund)])
    await caller.say("refund 400")
    await hears(caller, "Your refund is awaiting approval.")
    caller.session.update_options(endpointing_opts={"min_delay": 3})
    await caller.say("hello")
    await world.settle()
    await decide(world.sp)
    await world.advance(1)
    assert (bank.paid, "is applied" in caller.heard()) == ([400], False)
    await world.advance(3)
    await hears(caller, "You said hello. Your refund is applied.")


async def test_a_decision_waits_until_the_session_has_started(world, ring, bank, model, caplog):
    caller = await ring(tools=[world.sp.tool(approve=True)(bank.refund)])
    await caller.say("refund 400")
    await hears(caller, "Your refund is awaiting approval.")
    await caller.close()

    line = Line(model)
    await attach(world.sp, "support", line.session, customer="c-1")
    await decide(world.sp)
    await world.advance(2)
    await line.start(caller.agent())
    await eventually(world, lambda: "Your refund is applied." in line.speaker.heard)
    await line.session.aclose()
    assert "could not be told" not in caplog.text


async def test_a_model_cannot_cancel_an_action(world, ring, bank, model):
    @function_tool(flags=llm.ToolFlag.CANCELLABLE)
    @world.sp.tool
    async def refund(context: RunContext, order: str, amount: float) -> dict:
        await context.update("Asking the bank.")
        return await bank.refund(order, amount)

    cancel = Call("lk_agents_cancel_task", {"call_id": "scripted_1"})
    model.script = lambda shown: [cancel] if text_of(shown[-1]) == "cancel" else script(shown)
    caller = await ring(lambda: Agent(instructions="", tools=[refund]))
    await ask_for_a_refund_that_hangs(caller, bank)
    await hears(caller, "Asking the bank.")
    await caller.say("cancel")
    await hears(caller, "is not cancellable")
    bank.answers.set()
    await eventually(world, lambda: "applied: refund was carried out" in str(model.shown[-1]))


# --- Agents ---


class Billing(Agent):
    async def on_enter(self):
        self.session.generate_reply(instructions="Greet the caller.")


async def test_every_agent_is_shown_the_callers_context_from_its_first_word(world, ring, bank, model):
    await world.sp.profiles.put("c-1", {"tier": "gold"})
    await world.settle()
    refund = function_tool(world.sp.tool(bank.refund))

    @function_tool
    async def billing():
        return Billing(instructions="You do billing.", tools=[refund])

    caller = await ring(lambda: Billing(instructions="You greet.", tools=[billing]))
    await hears(caller, "Hello.")
    await caller.say("use billing")
    await hears(caller, "Hello.", times=2)
    await caller.say("refund 40")
    await hears(caller, "Your refund is applied.")

    assert [text_of(each[0]) for each in model.shown] == ["You greet."] * 2 + ["You do billing."] * 3
    assert [json.dumps(each).count("gold") for each in model.shown] == [1] * 5
    assert text_of(model.shown[0][-1]) == "Greet the caller."
    assert (answers(await transcript(world)), bank.paid) == (["applied", "applied"], [40])


async def test_a_handoff_that_was_talked_over_happens_without_running_again(world, ring, model):
    made = []

    async def billing():
        made.append(Billing(instructions=""))
        return made[-1]

    model.script = lambda _: [Call("billing"), "One moment. ", "I ", PAUSE]
    caller = await ring(tools=[billing])
    await caller.say("use billing")
    await hears(caller, "One moment.")
    await eventually(world, lambda: made)
    await caller.barge_in()
    assert caller.session.current_agent not in made

    model.script = script
    await caller.repeat()
    await hears(caller, "Hello.")
    assert made == [caller.session.current_agent]


async def test_tools_work_in_an_agent_that_a_tool_of_ours_started(world, ring, bank):
    refund = function_tool(world.sp.tool(bank.refund))

    @world.sp.tool
    async def billing(context: RunContext) -> None:
        context.session.update_agent(Billing(instructions="", tools=[refund]))

    caller = await ring(tools=[billing])
    await caller.say("use billing")
    await hears(caller, "Hello.")
    await caller.say("refund 40")
    await eventually(world, lambda: bank.paid == [40])


async def test_a_tool_may_await_a_task_that_talks_and_then_call_one_of_ours(world, ring, bank, model):
    refund = world.sp.tool(bank.refund)
    # LiveKit puts the tool's answer before what was said in its task.
    model.script = lambda shown: ["Your refund is applied."] if "applied: refund" in str(shown) else script(shown)

    class Confirm(AgentTask):
        async def on_enter(self):
            self.session.say("Are you sure?")

        @function_tool
        async def confirm(self) -> None:
            self.complete(40)

    async def returns() -> object:
        return await refund("A-17", await Confirm(instructions=""))

    caller = await ring(tools=[returns])
    await caller.say("use returns")
    await hears(caller, "Are you sure?")
    await caller.say("use confirm")
    await hears(caller, "Your refund is applied.")

    messages = await transcript(world)
    assert (bank.paid, answers(messages), await world.sp.reviews.list()) == ([40], ["applied"] * 3, [])
    assert [words for _, words in said(messages)] == [
        "use returns",
        "Are you sure?",
        "use confirm",
        "Your refund is applied.",
    ]


async def test_a_later_call_disconnects_the_earlier_one(world, ring):
    closed = asyncio.Event()
    (await ring()).session.on("close", closed.set)
    await ring()
    await eventually(world, closed.is_set)


# --- Jobs ---


async def test_jobs_in_threads_share_a_client_and_each_closes_its_connection(sp, settings, pipeline):
    shared, paid = Safepoint(**settings.model_dump(exclude_unset=True), host=False), []

    @function_tool
    @shared.tool
    async def refund(order: str, amount: float) -> None:
        paid.append(amount)

    async def job(amount):
        with fake_job_context() as context:
            line = Line(ScriptedModel())
            call = await attach(shared, "support", line.session, customer=f"c-{amount}")
            await line.start(Agent(instructions="", tools=[refund]))
            line.say(f"refund {amount}")
            await until(lambda: "applied" in line.speaker.heard)
            await asyncio.gather(*(each("done") for each in context._shutdown_callbacks))
        return call.run

    runs = await asyncio.gather(*(asyncio.to_thread(asyncio.run, job(amount)) for amount in (1, 2)))
    assert (sorted(paid), setup_of(shared).connections) == ([1, 2], {})
    assert [said(await sp.transcript(run))[-1][1] for run in runs] == ["Your refund is applied."] * 2


async def test_attach_says_what_is_wrong(world, ring, model):
    class Realtime(llm.RealtimeModel):
        __init__ = lambda self: None  # noqa: E731
        session = aclose = None

    unstarted, started, realtime = Line(model), Line(model), Line(model)
    realtime.session._llm = Realtime()
    await started.start(Agent(instructions=""))
    call = await attach(world.sp, "support", unstarted.session)
    for session, why in [
        (Agent(instructions=""), "and then the `AgentSession`"),
        (unstarted.session, "once for a session"),
        (started.session, "before `session.start`"),
        (realtime.session, "A realtime model"),
    ]:
        with pytest.raises(InvalidArgument, match=why):
            await attach(world.sp, "support", session)
    await started.session.aclose()
    await call.close()


async def test_the_example_refunds_once(settings):
    output = await python(settings, Path(__file__).parents[2] / "examples/livekit_call.py")
    assert output.status == 0, output.err
    assert output.out.splitlines()[-2:] == ["Agent: I have refunded the kettle.", "Refunds made: 1"]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in [each for each in sys.modules if each.startswith("safepoint.integrations.livekit")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "livekit.agents", None)
    with pytest.raises(ModuleNotFoundError, match=r"safepoint\[livekit\]"):
        import safepoint.integrations.livekit  # noqa: F401
