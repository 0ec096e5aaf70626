import asyncio
import base64
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from safepoint import AlreadyDecided, CustomerMismatch, EffectInDoubt, InvalidArgument
from tests.support.pipeline import consumers
from tests.support.waiting import until
from tests.workers.hosting import GROUNDS, command, decide, hosting, only_review, parked

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class ContactCentre(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Receiver)
        self.posts = []
        self.replies = {}  # By run: the statuses to give before 204. None drops the connection.

    def handoffs(self):
        return [Verifier(SECRET).verify(body, headers)["data"] for body, headers in self.posts]


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        post = self.rfile.read(int(self.headers["content-length"])), dict(self.headers)
        self.server.posts.append(post)
        replies = self.server.replies.get(Verifier(SECRET).verify(*post)["data"]["run"])
        if status := replies.pop(0) if replies else 204:
            self.send_response(status)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def centre(monkeypatch):
    with ContactCentre() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("SAFEPOINT_HANDOFF_URL", f"http://127.0.0.1:{server.server_port}/handoffs")
        monkeypatch.setenv("SAFEPOINT_HANDOFF_SECRET", SECRET)
        yield server
        server.shutdown()


async def hand_off(sp, run_id):
    async with sp.run(run_id) as run:
        return await run.handoff("billing", "Wants a person.")


async def test_a_handoff_briefs_the_contact_centre_and_comes_back(sp, settings, centre):
    began, handed_off = asyncio.Event(), asyncio.Event()

    async def lost(*, idempotency_key):
        raise ConnectionError

    async def slow(*, idempotency_key):
        began.set()
        await handed_off.wait()

    async def prepare(run):
        await run.identify("c-42")
        await run.claim("card_stolen", True, wait=30, **GROUNDS | {"confidence": 0.99})
        await run.claim("mood", "angry", confidence=0.1, evidence=[], wait=30)
        with contextlib.suppress(EffectInDoubt):
            await run.effect("block card", lost, in_doubt="retry")

    async def transfer(run):
        await began.wait()
        return await run.handoff("fraud", "Card stolen in Kraków.")

    @sp.agent("a")
    async def agent(run, _):
        await run.step(prepare)
        _, back = await asyncio.gather(run.effect("text", slow), transfer(run))
        return [back.status, back.value, back.reviewer, back.note]

    async with consumers(settings, "persister", "gate", "notifier"), hosting(sp):
        await sp.start("a", "r")
        (told,) = await until(centre.handoffs)
        handed_off.set()
        await parked(sp, "r")
        assert await sp.status("r") == "input-required"
        briefing = {
            "name": "fraud",
            "summary": "Card stolen in Kraków.",
            "customer": "c-42",
            "facts": {"card_stolen": True},
            "open_effects": ["text"],
            "in_doubt_effects": ["block card"],
        }
        assert told == {"id": told["id"], "tenant": "default", "run": "r", "queue": "fraud", **briefing}
        shown = (await sp.reviews.show(told["id"])).details  # As things stand, so the text has been sent.
        assert [each["name"] for each in shown.pop("done")] == ["text"]
        assert shown == briefing | {"open_effects": []}

        await sp.settle("r", "block card", "applied", None)
        back = ["--reviewer", "fraud desk", "--value", '{"reissue": true}', "--note", "Checked."]
        await command(settings, "reviews", "hand-back", told["id"], *back)
        assert await sp.result("r") == ["handed_back", {"reissue": True}, "fraud desk", "Checked."]
    ((body, headers),) = centre.posts
    with pytest.raises(WebhookVerificationError):
        Verifier(SECRET).verify(body.replace(b"c-42", b"c-43"), headers)


async def test_a_failed_delivery_is_retried_under_one_id_and_a_refused_one_is_a_dead_letter(sp, settings, centre):
    centre.replies = {"flaky": [503, None, 429], "refused": [422]}
    ids = {run_id: (await hand_off(sp, run_id)).id for run_id in ("flaky", "refused", "fine")}
    async with consumers(settings, "persister", "notifier"):
        await until(lambda: len(centre.posts) >= 6)
    delivered = sorted(headers["webhook-id"] for _, headers in centre.posts)
    assert delivered == sorted([*[ids["flaky"]] * 4, ids["refused"], ids["fine"]])
    (letter,) = (await command(settings, "dead-letters", "list", "--json")).json()
    assert "answered 422" in letter["cause"]


async def test_a_notifier_that_stops_during_an_outage_leaves_the_handoff_to_the_next(sp, settings, centre, persister):
    centre.replies = {"r": [503] * 1000}
    await hand_off(sp, "r")
    async with consumers(settings, "notifier"):
        await until(lambda: centre.posts)
    centre.replies, centre.posts = {}, []
    async with consumers(settings, "notifier"):
        assert (await until(centre.handoffs))[0]["run"] == "r"


async def test_a_handoff_is_made_once_and_handed_back_once(sp, persister):
    first, again = await hand_off(sp, "r"), await hand_off(sp, "r")
    review = await only_review(sp, "r")
    assert (first.status, first.id, again.id, review.kind) == ("pending", review.id, review.id, "handoff")
    with pytest.raises(InvalidArgument, match="hand-back"):
        await decide(sp, review)
    await sp.reviews.hand_back(review.id, "first", reviewer="one")
    with pytest.raises(AlreadyDecided):
        await sp.reviews.hand_back(review.id, "second", reviewer="other")
    assert (await hand_off(sp, "r")).value == "first"


async def test_identify_binds_a_run_to_one_customer(sp, persister):
    async with sp.run("r") as run:
        assert run.customer is None
        await run.identify("c-1")
        await run.identify("c-1")
        with pytest.raises(CustomerMismatch):
            await run.identify("c-2")
    with pytest.raises(CustomerMismatch):
        async with sp.run("r", customer="c-2"):
            pass
    assert [each.id for each in await until(lambda: sp.runs(customer="c-1"))] == ["r"]
    assert [each.event for each in await sp.history("r")] == ["customer_identified"]
