"""An error budget, through the SDK and the real gate."""

import pytest
from prometheus_client import REGISTRY
from pydantic import ValidationError

from safepoint import Evidence, FieldPolicy, GatePolicy, InvalidArgument, Policy, Safepoint
from safepoint.admin.calibration.budgets import budget_statuses, load_past
from safepoint.core.log.codec import read_record
from safepoint.core.log.records import Kind
from safepoint.core.policy.budget_bounds import PastOutcomes
from safepoint.core.policy.budget_records import BudgetId, ThresholdSet
from safepoint.core.ports import Topic
from safepoint.pipeline.gate import budgets
from safepoint.pipeline.gate.handler import Gate
from safepoint.sdk.client import setup_of
from safepoint.testing import World

INTENT = BudgetId("default", "intent")
PAST = PastOutcomes.of([(0.95, True)] * 300 + [(0.6, False)] * 200)


@pytest.fixture
async def world():
    async with World(Safepoint(policy=Policy(gate=GatePolicy(max_error=0.2, verify_excerpts=False)))) as world:
        yield world


def backend_of(world):
    return setup_of(world.sp).connected().backend


def logged(world, topic):
    return [each for (name, _), messages in world._servers.kafka.messages.items() if name is topic for each in messages]


async def claim(sp, confidence=0.95, id=None, field="intent", **options):
    async with sp.run(id, **options) as run:
        return await run.claim(field, "refund", confidence=confidence, evidence=[Evidence(source="crm")])


async def review(sp, review_id, *, right=True):
    await sp.reviews.assess(review_id, "checked", reviewer="desk-1")
    wrong = {} if right else {"value": "other", "note": "It is not a refund"}
    await sp.reviews.decide(review_id, "approve" if right else "override", reviewer="desk-1", **wrong)


async def preload(world, budget=INTENT):
    await load_past(backend_of(world), budget, PAST)
    await world.settle()


async def status(world):
    await world.settle()
    (only,) = await budget_statuses(backend_of(world), "default", GatePolicy())
    return only


async def test_it_holds_claims_until_the_reviews_that_it_asks_for_are_in(world):
    verdicts = [await claim(world.sp) for _ in range(60)]
    assert {(each.status, *each.reasons) for each in verdicts} == {("queued_for_review", "needs_more_reviews")}
    needed = verdicts[-1].reviews_needed
    assert needed == (await status(world)).reviews_needed
    for each in verdicts[: needed - 1]:
        await review(world.sp, each.id)
    assert (await status(world)).reviews_needed == 1
    for each in verdicts[needed - 1 : needed + 3]:
        await review(world.sp, each.id)

    committed, low = await claim(world.sp), await claim(world.sp, 0.9)

    assert (committed.status, committed.threshold, committed.reviews_needed) == ("committed", 0.95, None)
    assert (low.status, low.reasons) == ("queued_for_review", ["low_confidence"])
    named = next(r for r in map(read_record, logged(world, Topic.CHECKPOINTS)) if r.id == committed.threshold_id)
    assert ThresholdSet.of(named.header).standing.threshold == 0.95
    assert len(await world.sp.runs()) == 62


async def test_each_tenant_field_model_and_prompt_has_evidence_of_its_own(world):
    labels = {"model": "m1", "prompt": "p1"}
    await preload(world, BudgetId("default", "intent", "m1", "p1"))
    assert (await claim(world.sp, labels=labels | {"team": "cards"})).status == "committed"
    others = [{"labels": labels | {name: "new"}} for name in labels]
    for options in [*others, {}, {"labels": labels, "tenant": "other"}, {"labels": labels, "field": "tone"}]:
        assert (await claim(world.sp, **options)).reasons == ["needs_more_reviews"]


async def test_a_run_keeps_its_labels_until_an_opening_changes_them(world):
    await preload(world, BudgetId("default", "intent", "m2"))
    assert (await claim(world.sp, 0.3, "r", "tone", labels={"model": "m1", "team": "cards"})).status != "committed"
    async with world.sp.run("r", labels={"model": "m2"}):
        pass
    assert (await claim(world.sp, id="r")).status == "committed"
    assert (await world.sp.show("r")).labels == {"model": "m2", "team": "cards"}
    with pytest.raises(InvalidArgument, match="at most 8"):
        await claim(world.sp, id="r", labels={f"label-{number}": "x" for number in range(7)})


async def test_a_started_run_has_its_labels_under_a_worker(world):
    @world.sp.agent("agent")
    async def agent(run, input):
        return (await run.claim("intent", "refund", confidence=0.95, evidence=[Evidence(source="crm")])).status

    await preload(world, BudgetId("default", "intent", "m1"))
    await world.sp.start("agent", "r", labels={"model": "m1"})
    await world.advance(5)
    assert (await world.sp.show("r")).result == "committed"


async def test_a_label_that_differs_in_each_run_makes_only_so_many_budgets(world, monkeypatch):
    monkeypatch.setattr(budgets, "NEW_BUDGETS_A_DAY_MAX", 2)
    reasons = [(await claim(world.sp, labels={"prompt": str(number)})).reasons for number in range(3)]
    assert reasons == [["needs_more_reviews"], ["needs_more_reviews"], ["too_many_labels"]]
    await world.advance(25 * 3600)
    assert (await claim(world.sp, labels={"prompt": "2"})).reasons == ["needs_more_reviews"]


async def test_wrong_samples_raise_an_alarm_and_the_old_evidence_is_dropped(world):
    def alarms():
        return REGISTRY.get_sample_value("safepoint_budget_alarms_total", {"cause": "error_rose"}) or 0

    await preload(world)
    before = alarms()
    eager = await world.client(policy=Policy(gate=GatePolicy(sample_rate=1, verify_excerpts=False)))
    for verdict in [await claim(eager) for _ in range(10)]:
        await review(world.sp, verdict.id, right=False)
    await world.advance(5)

    assert alarms() == before + 1
    assert (await claim(world.sp)).reasons == ["needs_more_reviews"]
    assert not (await load_past(backend_of(world), INTENT, PAST))[0]
    assert ((await status(world)).alarm, (await status(world)).from_file) == ("error_rose", 0)


async def test_a_restart_a_second_copy_and_a_redelivery_change_no_verdict(world):
    held = await claim(world.sp, id="held")
    await preload(world)
    await world.advance(5)
    before = await claim(world.sp)
    await world.crash("gate")
    await Gate(backend_of(world), setup_of(world.sp).policy.gate).handle(logged(world, Topic.CLAIMS))
    await world.settle()

    assert (await claim(world.sp)).threshold_id == before.threshold_id != held.threshold_id
    assert await claim(world.sp, id="held") == held
    assert sum(read_record(each).header.kind is Kind.BUDGET for each in logged(world, Topic.CHECKPOINTS)) == 3


async def test_without_postgres_a_threshold_lasts_a_while_and_then_claims_are_held(world):
    await preload(world)
    await claim(world.sp)
    await world.stop("postgres")
    await world.advance(60)
    assert (await claim(world.sp)).status == "committed"
    await world.advance(budgets.UNCHECKED_SECONDS_MAX)
    assert (await claim(world.sp)).reasons == ["budget_unavailable"]
    await world.crash("gate")
    assert (await claim(world.sp)).reasons == ["budget_unavailable"]
    await world.start("postgres")
    assert (await claim(world.sp)).status == "committed"


async def test_forks_add_no_evidence_and_erasure_takes_none_away(world):
    await review(world.sp, (await claim(world.sp, id="r", customer="c")).id, right=False)
    fork = await world.sp.fork("r")
    await claim(world.sp, 0.99, fork)
    await world.sp.outcome(fork, "intent", correct=True)
    await world.sp.erase("c")
    await world.settle()
    assert [each.right for each in await backend_of(world).store.trials(INTENT.key, 0, 10)] == [False]


async def test_a_claim_that_another_check_holds_is_no_evidence(world):
    async with world.sp.run() as run:
        await review(world.sp, (await run.claim("intent", "refund", confidence=0.95, evidence=[])).id)
    assert ((await status(world)).answered, (await status(world)).unanswered) == (0, 0)


@pytest.mark.parametrize(
    ("stated", "reason"), [({"threshold": 0.99}, "low_confidence"), ({"max_error": 0.001}, "needs_more_reviews")]
)
async def test_an_agents_stricter_policy_applies(world, stated, reason):
    await preload(world)
    verdict = await claim(await world.client(policy=Policy(gate=GatePolicy(**stated, verify_excerpts=False))))
    assert verdict.reasons == [reason]
    assert verdict.policy.endswith("+agent")


def test_a_budget_replaces_the_threshold_unless_one_is_stated_beside_it():
    gate = GatePolicy(threshold=0.9, fields={"a": {"max_error": 0.03}, "b": {"max_error": 0.03, "threshold": 0.5}})
    assert [gate.rule_for(each).threshold for each in "abc"] == [0, 0.5, 0.9]
    assert gate.rule_for("a").tightened(FieldPolicy(**gate.stated_for("a"))) == gate.rule_for("a")
    assert gate.rule_for("a").tightened(FieldPolicy(max_error=0.1)).max_error == 0.03
    assert gate.rule_for("c").tightened(FieldPolicy(max_error=0.1)).threshold == 0.9
    assert GatePolicy(max_error=0.03, block_below=0.3).threshold == 0


@pytest.mark.parametrize("bad", [0, 3, True, "3%", float("nan")])
def test_a_budget_is_a_share(bad):
    with pytest.raises(ValidationError, match="max_error"):
        GatePolicy(max_error=bad)
