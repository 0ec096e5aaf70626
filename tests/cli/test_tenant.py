import pytest

from safepoint import RunNotFound
from safepoint.gateway.webhooks.settings import load_source
from safepoint.settings import Settings
from tests.support.pipeline import client
from tests.workers.hosting import command


@pytest.mark.parametrize("variable", ["SAFEPOINT_TENANT", "SAFEPOINT_TENANT_FILE"])
async def test_an_agent_and_a_command_take_the_same_tenant(settings, monkeypatch, tmp_path, variable):
    (tmp_path / "tenant").write_text("north\n")
    monkeypatch.setenv(variable, str(tmp_path / "tenant") if variable.endswith("_FILE") else "north")
    async with client(settings, tenant=None, timeout_seconds=20) as sp, sp.run("case") as run:
        await run.checkpoint("intent_confirmed")
    others = {name: value for name, value in settings.as_environment().items() if "TENANT" not in name}
    monkeypatch.setattr(Settings, "as_environment", lambda _: others)
    assert run.tenant == (await command(settings, "runs", "show", "case", "--json")).json()["tenant"] == "north"
    with pytest.raises(RunNotFound):
        await command(settings, "runs", "show", "case", "--tenant", "default")


def test_a_webhook_takes_it_too_unless_it_has_its_own(monkeypatch):
    monkeypatch.setenv("SAFEPOINT_TENANT", "north")
    monkeypatch.setenv("SAFEPOINT_GATEWAY_ZENDESK_TENANT", "default")
    assert (load_source("twilio").tenant, load_source("zendesk").tenant) == ("north", "default")
