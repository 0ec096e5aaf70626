import os

import pytest

from tests.conversations.desk import Bank
from tests.frameworks.model import ScriptedModel

# Set before any framework is imported, as some read these only then. Child processes inherit them.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LOGFIRE_SEND_TO_LOGFIRE="false",
    PYDANTIC_AI_NO_BANNER="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    DO_NOT_TRACK="1",
)


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def model():
    scripted = ScriptedModel()
    yield scripted
    assert scripted.refusals == []  # A framework may have swallowed the error, or a later attempt hidden it.
