from safepoint import Evidence
from tests.gate.test_on_servers import configured
from tests.support.pipeline import cli, consumers

POLICY = "[gate]\nverify_excerpts = false\nfields.intent.max_error = 0.03"


async def test_a_file_starts_a_budget_once_for_every_copy_of_the_gate(settings, sp, tmp_path):
    settings = configured(settings, tmp_path / "safepoint.toml", POLICY)
    file = tmp_path / "past.csv"
    file.write_text("confidence,right\n" + "0.5,no\n" * 100 + "0.7,yes\n" * 400)
    load = ("calibrate", str(file), "--correct", "right", "--load", "intent", "--label", "model=m1", "--json")

    async def claim(model):
        async with sp.run(labels={"model": model}) as run:
            return await run.claim("intent", "x", confidence=0.7, evidence=[Evidence(source="crm")], wait=60)

    async with consumers(settings, "persister"):
        first, again = await cli(settings, *load), await cli(settings, *load)
        assert [(each["threshold"], each["from_file"]) for each in first.json()] == [(0.7, 500)]
        assert again.json() == first.json()
        async with consumers(settings, "gate", "gate"):
            assert [(await claim("m1")).status for _ in range(6)] == ["committed"] * 6
            assert (await claim("m2")).reasons == ["needs_more_reviews"]
        shown = await cli(settings, "calibrate")
    assert "intent model=m2 holds every claim, and needs about 5" in shown.out
