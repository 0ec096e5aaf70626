"""The filters of a list of runs, and the values that they can be given."""

from safepoint.core.log.records import Kind, Outcome, Status
from safepoint.core.names import key_of
from safepoint.core.ports import RunFilter, RunSelection
from tests.contract.test_store import Filler, key


async def test_runs_are_found_by_period_outcome_labels_and_selection(backend):
    store, fill = backend.store, Filler(backend.store)

    async def ids(**where):
        return "".join(run.ref.id for run in await store.runs(RunFilter("t", **where)))

    root = fill.add("a", Kind.FENCE, labels={"model": "m1", "channel": "voice"}, customer="c1", agent="support")
    fill.add("b", Kind.FENCE, labels={"model": "m1", "channel": "chat"}, agent="billing")
    fill.add("c", Kind.FENCE, labels={"model": "m2"}, linked_customers=[key_of("c1")], agent="support")
    fill.add("d", Kind.FENCE)
    fill.add("e", Kind.FENCE, "other", labels={"model": "m1", "team": "x"}, customer="c1", agent="theirs")
    await fill.commit()
    fill.add("a", Kind.END, outcome=Outcome.COMPLETED)
    fill.add("b", Kind.END, outcome=Outcome.COMPLETED, name="idle")
    fill.add("d", Kind.CANCEL)
    await fill.commit()

    m1 = {"model": "m1"}
    assert [await ids(outcome=each) for each in ("completed", "idle", "canceled", "working")] == ["a", "b", "d", ""]
    assert (await ids(since=2, until=4), await ids(labels=m1), await ids(labels={"model": "m"})) == ("cb", "ba", "")
    for only_a in ({"until": 2}, {"outcome": "completed"}, {"agent": "support"}, {"before": (2, key("b"))}):
        assert await ids(labels=m1, **only_a) == "a"
    assert await ids(labels=m1, since=2) == await ids(labels=m1, limit=1) == await ids(labels=m1 | {"channel": "chat"})
    assert (await ids(labels=m1, status=Status.WORKING), await ids(labels=m1, customer="c1")) == ("", "a")
    among = RunSelection([key("d"), key("e", "other")], ["c1"], [key_of("c1")])
    assert (await ids(among=among), await ids(among=among, labels=m1)) == ("dca", "a")
    assert await ids(among=RunSelection([], [], [])) == ""
    assert await store.run_agents("t", 9) == ["billing", "support"]
    assert await store.run_outcomes("t", 2) == ["canceled", "completed"]
    assert await store.run_labels("t", 9) == {"channel": ["chat", "voice"], "model": ["m1", "m2"]}
    assert await store.run_labels("t", 1) == {"channel": ["chat"]}

    fill.add("c", Kind.FENCE, labels=m1)
    fill.add("a", Kind.ERASE, parent=None, subject=root.id, outcome=Outcome.ERASED)
    await fill.commit()
    assert await ids(labels=m1) == "cb"
    assert await store.run_labels("t", 9) == {"channel": ["chat"], "model": ["m1"]}
