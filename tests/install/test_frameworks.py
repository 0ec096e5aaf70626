"""safepoint resolves beside the newest agent frameworks. It is slow so that their releases cannot fail `make test`."""

import os
import sys

import pytest

from tests.support.tools import output_of

pytestmark = pytest.mark.slow

FRAMEWORKS = ["livekit-agents", "pipecat-ai", "openai-agents", "pydantic-ai-slim", "langchain"]


def resolve(*requirements):
    """Return the `name==version` lines that uv chooses. Nothing is installed."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--system-certs", "--no-header", "--no-annotate"]
    certificates = {"SSL_CERT_FILE": os.environ["PIP_CERT"]} if "PIP_CERT" in os.environ else {}
    options = ["--python", sys.executable]
    return output_of(*command, *options, input="\n".join(requirements), env=certificates | os.environ).splitlines()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_both_wheels_resolve_beside_the_newest_release(framework, wheel, client_wheel):
    # The newest release that installs on its own. Unpinned, a conflict would silently choose an older release.
    (newest,) = (line for line in resolve(framework) if line.startswith(f"{framework}=="))
    assert newest in resolve(newest, f"{wheel}[langgraph]")
    assert newest in resolve(newest, f"{client_wheel}[archive,langgraph,settle]")
