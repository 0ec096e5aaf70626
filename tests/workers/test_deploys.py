import sys
import textwrap

import pytest
from pydantic import BaseModel

from safepoint import ConfigError, StateMismatch, Unavailable
from safepoint.apps.worker.check import check_open_runs
from safepoint.sdk.importing import client_with_agents
from tests.support.pipeline import cli, client
from tests.support.waiting import until
from tests.workers.hosting import GROUNDS, command, decide, hosting, only_review, parked


class Before(BaseModel):
    acct: str = ""
    done: list[str] = []


class After(BaseModel):
    account: str = ""
    done: list[str] = []


def rename(state, version):
    assert version == 1
    return {"account": state.pop("acct"), **state}


def release(settings, provider, steps, **schema):
    async def step(run, name):
        if name == "approval":
            await run.propose(name, "It is due.", **GROUNDS)
        else:
            await run.effect(name, provider.act, name)
        run.state.done.append(name)

    sp = client(settings, lease_seconds=30)

    @sp.agent("a", **{"state": Before(acct="4471")} | schema)
    async def agent(run, _):
        for name in steps:
            await run.step(step, name, name=name)
        return run.state

    return sp


@pytest.fixture
async def review(sp, settings, provider, persister):
    async with hosting(release(settings, provider, ["verify", "quote", "approval", "order"])):
        await parked(sp, await sp.start("a", "r"))
    return await only_review(sp, "r")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a module in the current folder. What it imports is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda source: (tmp_path / "deployed.py").write_text(textwrap.dedent(source))
    sys.modules.pop("deployed", None)


async def test_a_deploy_may_add_and_reorder_steps_around_a_parked_run(sp, settings, provider, review):
    async with hosting(release(settings, provider, ["quote", "screen", "verify", "approval", "order"])):
        await decide(sp, review)
        assert (await sp.result("r"))["done"] == ["verify", "quote", "screen", "approval", "order"]
    assert provider.calls == ["verify", "quote", "screen", "order"]


async def test_a_renamed_field_stops_the_run_until_a_deploy_migrates_it(sp, settings, provider, review, caplog):
    steps = ["verify", "quote", "approval", "order"]
    await decide(sp, review)
    history = await sp.history("r", everything=True)
    async with hosting(release(settings, provider, steps, state=After)):
        await until(lambda: "state.acct is not a field of After" in caplog.text)
    assert await sp.history("r", everything=True) == history

    async with hosting(release(settings, provider, steps, state=After, version=2, migrate=rename)):
        assert await sp.result("r") == {"account": "4471", "done": steps}
    assert provider.calls == ["verify", "quote", "order"]
    assert (await sp.show("r")).version == 2


async def test_a_state_is_migrated_once_and_older_code_then_refuses_it(sp):
    async with sp.run("r", state=Before(acct="4471")) as run:
        await run.checkpoint("step_completed")
    for _ in range(2):  # A second migration would fail on the missing field.
        async with sp.run("r", state=After, version=2, migrate=rename) as run:
            assert run.state.account == "4471"
    with pytest.raises(StateMismatch, match="Run the newer code"):
        async with sp.run("r", state=Before):
            pass


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"state": After}, "state.acct is not a field"),
        ({"state": After, "version": 2}, "migrate="),
        ({"state": After, "version": 2, "migrate": lambda state: state["gone"]}, "raised KeyError"),
        ({"state": After, "version": 2, "migrate": rename}, None),
    ],
)
async def test_the_check_names_the_runs_that_would_not_load(sp, settings, provider, review, schema, problem):
    history = await sp.history("r", everything=True)
    async with release(settings, provider, [], **schema) as candidate:
        check = await check_open_runs(candidate)
    assert check.checked == 1
    assert [(each.run, problem in each.problem) for each in check.problems] == ([("r", True)] if problem else [])
    assert await sp.history("r", everything=True) == history


async def test_the_check_command_reads_every_open_run_and_exits_1(sp, settings, review, project, monkeypatch):
    monkeypatch.setattr("safepoint.apps.worker.check._PAGE", 2)
    for _ in range(4):
        await sp.start("a", tenant="acme")
    await sp.start("elsewhere")
    await sp.cancel(await sp.start("a"))
    await sp.fork("r")
    project("""
        from safepoint import Safepoint
        sp = Safepoint()
        @sp.agent("a", version=2)
        async def agent(run, _): ...
    """)
    checked = await command(settings, "worker", "deployed:sp", "--check")
    assert checked.status == 1
    assert "has version 1 and this code has 2" in checked.out
    assert "4 of 5 open runs would load" in checked.out
    assert "1 of the agent 'elsewhere'" in checked.out
    await sp.cancel("r")
    report = (await command(settings, "worker", "deployed.py:sp", "--check", "--json")).json()
    assert report == {"checked": 4, "problems": [], "other_agents": {"elsewhere": 1}}


async def test_the_check_does_not_pass_on_a_stale_list_of_runs(sp, settings, monkeypatch):
    monkeypatch.setattr("safepoint.apps.worker.check._CATCH_UP_TIMEOUTS", 0.05)
    await sp.start("a")
    with pytest.raises(Unavailable, match="persister"):
        await check_open_runs(sp)


@pytest.mark.parametrize(
    ("target", "source", "message"),
    [
        ("deployed", "", "MODULE:OBJECT"),
        ("absent.agents:sp", "", "no module 'absent.agents'"),
        ("app/json.py:sp", "", "no file 'app/json.py'"),
        ("app/agents:sp", "", "with dots"),
        ("deployed:sp", "import absent_library", "imports absent_library"),
        ("deployed:sp", "from json import absent", "cannot import name 'absent'"),
        ("deployed:sp", "sp = 1", "no Safepoint client named 'sp'"),
        ("deployed:sp", "import safepoint; app = safepoint.Safepoint()", "Did you mean deployed:app"),
        ("deployed:sp", "import safepoint; sp = safepoint.Safepoint()", "has no agents.*adapter's `conversation"),
    ],
)
def test_a_wrong_import_path_gets_a_clear_error(project, target, source, message):
    project(source)
    with pytest.raises(ConfigError, match=message):
        client_with_agents(target)


async def test_the_worker_command_reports_a_wrong_import_path_in_one_line(settings):
    output = await cli(settings, "worker", "absent:sp")
    assert (output.status, len(output.err.splitlines())) == (1, 1)
    assert "no module 'absent'" in output.err
