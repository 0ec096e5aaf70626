"""What the notifier posts, to whom, and in what order."""

import json

import pytest

from safepoint import ConfigError
from safepoint.common.dead_letters import waiting_dead_letters
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.ports import Topic
from safepoint.pipeline.notifier.progress import Progress
from safepoint.pipeline.notifier.settings import NotifierSettings, Route
from safepoint.pipeline.persister.handler import Persister
from tests.conversations.desk import Chat, decide
from tests.support.waiting import until
from tests.webhooks.receiver import is_done, notifier_of

SECRET = "a" * 44


@pytest.fixture
def chat(world):
    @world.sp.conversation("support", attempts=1)
    async def support(turn):
        if turn.message == "crash":
            raise ValueError("the customer's words")
        if turn.message.startswith("bye"):
            await turn.finish()
        return turn.message

    return Chat(world.sp, "+441632960011")


async def post_all(world, *entries, **settings):
    async with notifier_of(world, webhooks=json.dumps(entries) if entries else None, **settings) as notifier:
        await until(lambda: is_done(notifier))


async def test_only_a_reply_that_nobody_waits_for_is_posted(world, chat, receiver):
    await chat.say("awaited")
    run = (await chat.say("unawaited", wait=0)).run
    await world.settle()
    await chat.say("crash")
    await chat.say("crash", wait=0)
    await post_all(world, receiver.entry("reply"))
    names = {"tenant": "default", "run": run, "conversation": "support", "conversation_id": chat.id}
    assert [(post["type"], post["data"] | {"id": None}) for post in receiver.taken] == [
        ("safepoint.reply", names | {"id": None, "turn": 2, "reply": "unawaited"}),
        ("safepoint.reply.failed", names | {"id": None, "turn": 4}),
    ]


async def test_a_reply_waits_for_the_one_before_it_but_not_for_a_refused_one(world, chat, receiver):
    for text in ("one", "two", "three"):
        await chat.say(text, wait=0)
    answers = [500, 503, 204, 422]
    receiver.answer = lambda _: answers.pop(0) if answers else 204
    await post_all(world, receiver.entry("reply"))
    assert [post["data"]["reply"] for post in receiver.tries] == ["one", "one", "one", "two", "three"]
    (letter,) = await waiting_dead_letters(world.sp._connected().backend)
    assert "answered 422" in letter.cause


async def test_replies_keep_their_order_when_the_persister_comes_to_a_later_run_first(world, chat, receiver):
    backend = world.sp._connected().backend

    async def partitions():
        conversation = ConversationRef.of(await backend.conversation_salt(), "default", "support", chat.id)
        return [await backend.log.partition_of(Topic.CHECKPOINTS, conversation.run(n).key.encode()) for n in (1, 2, 3)]

    while (places := await partitions())[2] in places[:2]:
        chat.id += "1"
    await world.stop("persister")
    for text in ("bye 1", "bye 2", "hello"):
        await chat.say(text, wait=0)
        await world.settle()
    await Persister(backend).handle(world._servers.kafka.messages[Topic.CHECKPOINTS, places[2]])
    await world.start("persister")
    await post_all(world, receiver.entry("reply"))
    assert receiver.replies == ["bye 1", "bye 2", "hello"]


async def test_a_reviews_posts_have_no_content(world, receiver):
    async with world.sp.run("case", customer="mira") as run:
        await run.claim("mood", "SECRET", confidence=0.4321, evidence=[{"source": "SECRET"}], wait=5)
        await world.settle()
        (review,) = await world.sp.reviews.list()
        await decide(world.sp, "escalate", note="SECRET")
        senior = {"reviewer": "manager", "role": "senior"}
        await world.sp.reviews.assess(review.id, "SECRET", **senior)
        await world.sp.reviews.decide(review.id, "override", value="SECRET too", note="SECRET", **senior)
        await run.handoff("fraud", "SECRET")
        await run.finish()
    await post_all(world, receiver.entry("review"))
    assert [
        (post["type"], *map(post["data"].get, ("kind", "name", "status", "reviewer"))) for post in receiver.taken
    ] == [
        ("safepoint.review.opened", "claim", "mood", None, None),
        ("safepoint.review.decided", "claim", "mood", "escalated", "supervisor"),
        ("safepoint.review.decided", "claim", "mood", "overridden", "manager"),
        ("safepoint.review.opened", "handoff", "fraud", None, None),
        ("safepoint.review.decided", "handoff", "fraud", "withdrawn", None),
    ]
    assert [post["data"]["review"] for post in receiver.taken[:3]] == [review.id] * 3
    assert len({post["data"]["id"] for post in receiver.taken}) == 5
    assert not any(word in json.dumps(receiver.taken) for word in ("SECRET", "0.4321", "mira"))


async def test_a_fork_posts_nothing(world, chat, receiver):
    async with world.sp.run("case") as run:
        await run.checkpoint("account_verified")
    await world.sp.fork("case", new_id="fork")
    async with world.sp.run("fork") as run:
        await run.handoff("fraud", "What if?")
    await post_all(world, receiver.entry("handoff", "review", "reply"))
    assert receiver.tries == []


async def test_each_endpoint_gets_only_what_it_asked_for(world, chat, new_receiver):
    old, shared, own = [await new_receiver().listen() for _ in range(3)]
    for tenant in ("default", "acme"):
        await chat.say("hello", wait=0, tenant=tenant)
        await chat.say("crash", tenant=tenant)
    entries = shared.entry("reply"), own.entry("reply", tenant="acme")
    await post_all(world, *entries, handoff_url=old.url, handoff_secret=old.secret)
    assert [sorted((post["type"], post["data"]["tenant"]) for post in each.taken) for each in (old, shared, own)] == [
        [("safepoint.handoff", "acme"), ("safepoint.handoff", "default")],
        [("safepoint.reply", "default")],
        [("safepoint.reply", "acme")],
    ]


async def test_a_post_that_waited_is_dropped_once_its_run_is_gone(world, chat, receiver):
    sp = world.sp
    await chat.say("hello", wait=0, customer="mira")
    for run_id, customer in (("erased", "mira"), ("reused", "noor"), ("kept", "noor")):
        async with sp.run(run_id, customer=customer) as run:
            await run.handoff("fraud", "old")
    await world.settle()
    await sp.erase("mira")
    await sp.delete("reused", free_id=True)
    await world.advance(5)
    async with sp.run("reused") as run:
        await run.handoff("fraud", "new")
    await post_all(world, receiver.entry("handoff", "reply"))
    posted = sorted((post["data"]["run"], post["data"]["summary"]) for post in receiver.taken)
    assert posted == [("kept", "old"), ("reused", "new")]


async def test_the_notifier_is_unready_only_if_every_endpoint_is_down(world, chat, new_receiver):
    dead, live = new_receiver(), await new_receiver().listen()
    live.answer = lambda post: 500 if live.taken else 204
    await chat.say("hello", wait=0)
    await chat.say("hello", wait=0, tenant="acme")
    entries = json.dumps([dead.entry("reply"), live.entry("reply", tenant="acme")])
    async with notifier_of(world, webhooks=entries) as notifier:
        await until(lambda: live.taken and notifier._deliveries[Route(None, "reply")].failure)
        assert notifier.problem is None
    async with notifier_of(world, webhooks=entries) as notifier:
        assert "SAFEPOINT_WEBHOOKS" in await until(lambda: notifier.problem)


def test_progress_fits_in_a_commit_and_never_skips_a_post():
    routes = [Route(f"tenant {number}", "reply") for number in range(1000)]
    behind = {route: 10**12 + number * 10**7 for number, route in enumerate(routes)}
    offset, metadata = Progress(2 * 10**12, behind).as_commit(routes)
    restored = Progress.of_commit(offset, metadata, routes)
    assert (offset, len(metadata) <= 4096) == (10**12, True)
    assert all(restored.behind.get(route, restored.read) <= behind[route] for route in routes)
    assert Progress.of_commit(7, "", routes) == Progress(7)


def test_a_tenants_new_route_takes_over_what_waited_on_the_shared_one():
    shared, own = Route(None, "reply"), Route("acme", "reply")
    progress = Progress(9, {shared: 3})
    assert Progress.of_commit(*progress.as_commit([shared]), [shared, own]) == Progress(9, {shared: 3, own: 3})
    assert Progress.of_commit(*progress.as_commit([shared, own]), [shared, own]) == progress


def webhooks(**changes):
    return json.dumps([{"url": "https://desk.invalid", "secret": SECRET, "events": ["handoff"]} | changes])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "no endpoint"),
        ({"handoff_url": "http://", "handoff_secret": SECRET}, "SAFEPOINT_HANDOFF_URL"),
        ({"handoff_url": "https://desk.invalid"}, "SAFEPOINT_HANDOFF_SECRET"),
        ({"handoff_url": "https://desk.invalid", "handoff_secret": SECRET, "webhooks": webhooks()}, "Remove one"),
        ({"webhooks": SECRET}, "Invalid JSON"),
        ({"webhooks": webhooks(events=["replies"])}, "entry 1: events: .*'reply'"),
        ({"webhooks": webhooks(tenants="acme")}, "entry 1: Extra"),
        ({"webhooks": webhooks(secret="not base64!")}, "`secret` in entry 1"),
        ({"webhooks": webhooks(url="desk")}, "`url` in entry 1"),
    ],
)
def test_bad_settings_are_named_and_no_secret_is(settings, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        NotifierSettings.load(**settings).routes()
    assert SECRET not in str(raised.value)
