"""The command as a user runs it, on real servers."""

import asyncio
import contextlib
import json
import os
import pty
import re
import signal
import subprocess

import httpx2
import psutil
import pytest

from tests.conftest import _drop_namespace
from tests.conversations.desk import answers, said
from tests.support.pipeline import client, process
from tests.support.waiting import until


class Demo:
    """`safepoint demo` in a process group of its own, so that whatever it starts can be found."""

    def __init__(self, child, output):
        self.child = child
        self._output = output
        self.namespace = None

    @property
    def text(self):
        return self._output.read_text()

    def processes(self):
        found = []
        for each in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(each.pid) == self.child.pid and each.status() != psutil.STATUS_ZOMBIE:
                    found.append((each.pid, " ".join(each.cmdline())))
        return found

    async def says(self, pattern):
        await until(lambda: re.search(pattern, self.text) or self.child.returncode is not None, 240)
        found = re.search(pattern, self.text)
        assert found, self.text
        return found

    def press_ctrl_c(self):
        os.killpg(self.child.pid, signal.SIGINT)

    async def ends(self, status):
        assert await asyncio.wait_for(self.child.wait(), 240) == status, self.text
        assert self.processes() == []
        assert "Traceback" not in self.text


@pytest.fixture
def start(stack, tmp_path):
    @contextlib.asynccontextmanager
    async def started(*arguments, launcher=("-m", "safepoint"), **options):
        output = tmp_path / "output"
        with output.open("w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "cwd": tmp_path} | options
            settings = stack.settings(lease_seconds=1)
            async with process(settings, *launcher, "demo", *arguments, process_group=0, **options) as child:
                demo = Demo(child, output)
                try:
                    yield demo
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
        if namespace := demo.namespace or next(iter(re.findall(r"NAMESPACE=(\w+)", demo.text)), None):
            await _drop_namespace(stack.settings(namespace=namespace))

    return started


async def test_the_story_orders_one_card_and_pays_one_refund_once_it_is_approved(start, stack, tmp_path):
    (tmp_path / "safepoint.toml").write_text("[gate]\nthreshold = 0.1\n")  # The user's policy is not the story's.
    users_own = {
        "SAFEPOINT_TENANT": "acme",
        "SAFEPOINT_LOADERS": "production_crm:sp",
        "SAFEPOINT_METRICS_PORT": "not for the demo",
        "OTEL_TRACES_EXPORTER": "none",
    }
    async with start(env=users_own) as demo:
        await demo.ends(0)
        for line in ("scripted", "kill -9", "status -9", "ready in Redis", "1 freeze, 1 order", "4 messages were sent"):
            assert line in demo.text
        assert "✗" not in demo.text
        assert "[Y/n]" not in demo.text
        assert "local stack" not in demo.text
        namespace, run_id = (await demo.says(r"NAMESPACE=(\w+) .* runs transcript (\S+)")).groups()
        async with client(stack.settings(namespace=namespace)) as sp:
            run, history = await sp.show(run_id), await sp.history(run_id, everything=True)
            assert (run.status, list(run.facts)) == ("completed", ["intent"])
            assert [review.name for review in await sp.reviews.list()] == ["fuel_charge"]
            transcript = await sp.transcript(run_id)
        assert [role for role, _ in said(transcript)] == [*["user", "assistant"] * 3, "assistant"]
        assert said(transcript)[1][1].endswith("did you know that")
        assert answers(transcript) == ["applied", "applied", "awaiting_approval", "applied"]
        screen = " ".join(demo.text.split())
        assert [text for _, text in said(transcript) if text not in screen] == []
        before_takeover = history[: [each.event for each in history].index("run_resumed")]
        assert [each.event for each in before_takeover if each.name == "order_card#2"] == ["effect_started"]
        shown, received = map(int, (await demo.says(r"are (\d+) of its (\d+) spans")).groups())
        assert 10 <= len(re.findall(r"\d\.\d\d s  \w+", demo.text)) == shown < len(history) < received


@pytest.mark.slow
async def test_in_a_terminal_the_story_ends_in_the_console(start, tmp_path):
    keyboard, terminal = pty.openpty()
    loop = asyncio.get_running_loop()
    # TTY_COMPATIBLE turns off the colours and the pauses for reading.
    async with start(stdin=terminal, stdout=terminal, stderr=terminal, env={"TTY_COMPATIBLE": "0"}) as demo:
        with (tmp_path / "output").open("ab", buffering=0) as screen:
            loop.add_reader(keyboard, lambda: screen.write(os.read(keyboard, 65536)))
            try:
                await demo.says(r"\[Y/n\]")
                os.write(keyboard, b"\n")
                link = (await demo.says(r"(http://(?:127\.0\.0\.1|localhost):\d+/\S*)\s")).group(1)

                async def queue_page():
                    with contextlib.suppress(httpx2.ConnectError):
                        return await browser.get(link)

                async with httpx2.AsyncClient(follow_redirects=True, trust_env=False, timeout=60) as browser:
                    assert "card-support-" in (await until(queue_page, 120)).text
                assert any("serve persister" in command for _, command in demo.processes())
                demo.press_ctrl_c()
                await demo.ends(0)
            finally:
                loop.remove_reader(keyboard)
                os.close(keyboard)
                os.close(terminal)


async def test_a_playback_survives_a_kill_at_each_kind_of_point(start, stack, file):
    async with start("--conversations", file, "--kills", 3, "--json", stdout=subprocess.PIPE) as demo:
        await demo.ends(0)
        figures = json.loads(await demo.child.stdout.read())
        async with client(stack.settings(namespace=(await demo.says(r"NAMESPACE=(\w+)")).group(1))) as sp:
            histories = [await sp.history(run.id, everything=True) for run in await sp.runs()]
    events = [each.event for history in histories for each in history]
    assert events.count("run_resumed") >= 3
    assert events.count("effect_retried") >= 2
    assert 1 <= figures.pop("calls_repeated") <= events.count("effect_retried")
    assert figures.pop("spans") == figures.pop("checkpoints") > len(events)  # The ephemeral ones too.
    assert figures == {
        "conversations": 3,
        "transcripts_equal": 3,
        "states_equal": 3,
        "messages": 5,
        "messages_sent": 10,
        "replies_equal": 5,
        "prompts_left_out": 1,
        "kills": 3,
        "writes_expected": 5,
        "writes_applied": 5,
    }


SABOTAGE = """
from safepoint.cli.main import main
from safepoint.tools.demo import playback, stage

check = playback.Playback.check

async def check_after_sabotage(self):
    bank, spans = self._stage.bank, self._stage.collector.spans
    await self._stage.catch_up(await self._stage.checkpoints_on_topics())
    spans.popitem()
    stage._STALL_SECONDS = 0
    call = (await bank.ledger())[0]
    await bank.call(call.operation, call.arguments, idempotency_key="another key")
    self._conversations[2].turns[0].message = "Goodbye"
    return await check(self)

playback.Playback.check = check_after_sabotage
main()
"""


@pytest.mark.slow
async def test_a_playback_that_finds_differences_names_them_and_fails(start, file):
    async with start("--conversations", file, "--kills", 0, launcher=("-c", SABOTAGE)) as demo:
        await demo.ends(1)
    for line in (
        "2 of 3 equal",
        "Line 3: the transcript",
        "6 applied, of 5",
        "applied 2 times",
        "has no span",
        "found: 3",
    ):
        assert line in demo.text
    assert "Nothing was lost" not in demo.text


@pytest.mark.parametrize(
    ("interrupt", "status"), [(Demo.press_ctrl_c, 130), (lambda demo: demo.child.terminate(), 143)]
)
async def test_an_interrupted_demo_leaves_no_process(start, interrupt, status):
    async with start() as demo:
        (pid,) = await until(lambda: [pid for pid, command in demo.processes() if "serve tracer" in command], 240)
        demo.namespace = psutil.Process(pid).environ()["SAFEPOINT_NAMESPACE"]
        interrupt(demo)
        await demo.ends(status)
        assert "Interrupted" in demo.text


@pytest.mark.slow
async def test_a_killed_demo_leaves_no_process(start):
    async with start() as demo:
        (pid,) = await until(lambda: [pid for pid, command in demo.processes() if "serve tracer" in command], 240)
        demo.namespace = psutil.Process(pid).environ()["SAFEPOINT_NAMESPACE"]
        demo.child.kill()
        await until(lambda: not demo.processes(), 60)


STALLED_INSTALL = """
from safepoint.cli.main import main
from safepoint.local import commands, stack

# It sleeps only once its input is closed, when its parent has begun to wait for it.
stack.Stack.up = lambda self: commands.run("download", ["sh", "-c", "cat; exec sleep 200"], advice="")
main()
"""
NO_SERVERS = {"SAFEPOINT_KAFKA": "", "SAFEPOINT_REDIS_URL": "", "SAFEPOINT_POSTGRES_URL": ""}


async def test_a_demo_that_is_stopped_during_a_download_ends_the_download(start, tmp_path):
    environment = NO_SERVERS | {"SAFEPOINT_HOME": str(tmp_path / "home")}
    async with start(launcher=("-c", STALLED_INSTALL), env=environment) as demo:
        await until(lambda: any(command == "sleep 200" for _, command in demo.processes()), 240)
        demo.child.terminate()
        await demo.ends(143)


async def test_a_bad_line_is_reported_before_any_server_is_needed(start, file, tmp_path):
    file.write_text(file.read_text() + "{}\n")
    async with start("--conversations", file, env=NO_SERVERS | {"SAFEPOINT_HOME": str(tmp_path / "home")}) as demo:
        await demo.ends(1)
    assert "line 4: `messages` is missing" in demo.text
    assert not (tmp_path / "home").exists()
