"""Agents run from safepoint-client, in an environment that has nothing else."""

import asyncio
import re
import subprocess

import pytest

from tests.support.pipeline import spawned

pytestmark = pytest.mark.slow

IMPORT_THE_SDK = """
import importlib, pkgutil, safepoint.sdk
for module in pkgutil.walk_packages(safepoint.sdk.__path__, "safepoint.sdk."):
    importlib.import_module(module.name)
"""

CONNECT = """
import asyncio, safepoint

async def main():
    async with safepoint.Safepoint():
        pass

asyncio.run(main())
"""

GRAPH = """
import asyncio, safepoint
from safepoint.integrations.langgraph import SafepointSaver
from langgraph.graph import START, StateGraph

saver = SafepointSaver(safepoint.Safepoint())
graph = StateGraph(dict).add_node("greet", lambda _: {"said": "hello"}).add_edge(START, "greet").compile(saver)
thread = {"configurable": {"thread_id": "call-1"}}
graph.invoke({"said": ""}, thread)
print(graph.get_state(thread).values)
"""


@pytest.fixture
def venv(tmp_path):
    return tmp_path / "venv"


@pytest.fixture
def run(settings, install, venv, client_wheel):
    """`await run(code)` returns what the code printed, errors included, in the client's environment."""
    python = install(venv, client_wheel)

    async def run(code, **variables):
        options = {"cwd": venv, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = settings.as_environment() | {"SAFEPOINT_TIMEOUT_SECONDS": "20"} | variables
        async with spawned(python, "-c", code, env=environment, **options) as child:
            return (await asyncio.wait_for(child.communicate(), 120))[0].decode()

    return run


async def install_what_it_says(error, install, venv):
    """Follow the error's advice for the client."""
    (requirement,) = re.findall(r"'(safepoint-client\[\w+])'", error.splitlines()[-1])
    await asyncio.to_thread(install, venv, requirement)


async def test_the_readmes_agent_runs_and_resumes(run, pipeline, pytestconfig):
    assert "No module named 'faststream'" in await run("import faststream")
    assert await run(IMPORT_THE_SDK) == ""
    (agent,) = re.findall(r"^```python\n(.*?)^```", (pytestconfig.rootpath / "README.md").read_text(), re.S | re.M)
    assert (await run(agent)).startswith("Please confirm your date of birth.\nThe bank takes the order.\norder-17 ")
    assert await run(agent) == "order-17 queued_for_review ['low_confidence'] resumed\n"


async def test_an_archive_says_which_extra_it_needs(run, install, venv, tmp_path):
    await install_what_it_says(await run(CONNECT, SAFEPOINT_ARCHIVE_URL=str(tmp_path)), install, venv)
    assert await run(CONNECT, SAFEPOINT_ARCHIVE_URL=str(tmp_path)) == ""


async def test_the_saver_says_which_extra_it_needs(run, install, venv):
    await install_what_it_says(await run(GRAPH), install, venv)
    assert await run(GRAPH) == "{'said': 'hello'}\n"


SETTLE = """
import asyncio, contextlib, safepoint

async def order(*, idempotency_key: str) -> int:
    raise TimeoutError

async def main():
    async with safepoint.Safepoint() as sp:
        with contextlib.suppress(safepoint.EffectInDoubt):
            async with sp.run("case") as run:
                await run.effect("order", order)
        await sp.settle("case", "order", "applied", 17)
        async with sp.run("case") as run:
            print(await run.effect("order", order))

asyncio.run(main())
"""


async def test_a_settlement_says_which_extra_it_needs(run, pipeline, install, venv):
    await install_what_it_says(await run(SETTLE), install, venv)
    assert await run(SETTLE) == "17\n"
