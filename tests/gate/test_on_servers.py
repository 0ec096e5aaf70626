import pytest
from pydantic import BaseModel

from safepoint import ContractViolation, Evidence
from safepoint.core.log.records import Kind
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.sdk.chain.reader import Reader
from tests.support.pipeline import client, consumers
from tests.support.waiting import until

GROUNDS = {"evidence": [Evidence(source="crm")], "wait": 60}


def configured(settings, path, text):
    path.write_text(text)
    return settings.model_copy(update={"config": path})


async def records(sp, run_id, kind):
    cursor = await Reader(sp._connected().backend, RunRef("default", run_id)).read(EVERYTHING)
    return [entry.record for entry in cursor.entries if entry.record.header.kind is kind]


async def test_each_field_has_its_rule_and_no_replay_changes_a_verdict(settings, sp, tmp_path):
    first = """[gate]
        name = "first"
        block_below = 0.3
        fields.amount.threshold = 0.95
        fields.intent.sample_rate = 1"""
    claims = {"amount": 0.9, "intent": 0.9, "tone": 0.9, "guess": 0.1}
    async with consumers(settings, "persister"), sp.run("r") as run:
        async with consumers(configured(settings, tmp_path / "first.toml", first), "gate"):
            verdicts = [await run.claim(field, "x", confidence=each, **GROUNDS) for field, each in claims.items()]
        assert [each.status for each in verdicts] == ["queued_for_review", "committed", "committed", "blocked"]
        assert verdicts[0].policy.startswith("first@")

        lenient = configured(settings, tmp_path / "second.toml", '[gate]\nname = "second"\nthreshold = 0')
        async with consumers(lenient, "gate"):
            for claim in await records(sp, "r", Kind.CLAIM):
                await sp._connected().backend.log.append(Topic.CLAIMS, RunRef("default", "r").key.encode(), claim.raw)
            # It follows the replayed claims in their partition, so they have been judged again once it has.
            later = await run.claim("later", "x", confidence=0.1, **GROUNDS)

        assert (later.status, later.policy.split("@")[0]) == ("committed", "second")
        assert set(run.facts) == {"intent", "tone", "later"}
        stored = [data_of(each) for each in await records(sp, "r", Kind.VERDICT)]
        assert [each["rule"]["threshold"] for each in stored] == [0.95, 0.82, 0.82, 0.82, 0]

        await until(lambda: sp.reviews.list(kind="sample"))
        assert {(each.name, each.kind) for each in await sp.reviews.list()} == {
            ("amount", "claim"),
            ("intent", "sample"),
        }


class Verified(BaseModel):
    account: int


async def test_a_boundary_that_breaks_its_contract_writes_nothing(settings, pipeline, tmp_path):
    text = '[contracts]\nresolution_proposed = ["facts.intent"]\ntool_called = ["state.tool"]'
    settings = configured(settings, tmp_path / "safepoint.toml", text)

    async def verify(run, account):
        run.state["account"] = account

    async with client(settings, contracts={"account_verified": Verified}) as sp, sp.run("r") as run:
        await run.claim("intent", "refund", confidence=0.5, **GROUNDS)
        for path, boundary in [
            ("state.account", lambda: run.checkpoint("account_verified")),
            ("state.account", lambda: run.step(verify, "none", event="account_verified")),
            ("state.tool", lambda: run.checkpoint("tool_called")),
            ("facts.intent", lambda: run.propose("refund", "Refund it", confidence=0.9, evidence=[])),
        ]:
            with pytest.raises(ContractViolation) as raised:
                await boundary()
            assert (raised.value.path, run.state) == (path, {})

        await run.step(verify, 7, event="account_verified")
        await run.claim("intent", "full refund", confidence=0.9, **GROUNDS)
        await run.propose("refund", "Refund it", confidence=0.9, evidence=[])
        assert len(await records(sp, "r", Kind.CHECKPOINT)) == len(await records(sp, "r", Kind.PROPOSAL)) == 1
