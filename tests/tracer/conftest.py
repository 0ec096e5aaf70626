import os

import pytest

from tests.tracer.reading import Own


@pytest.fixture
def own():
    return Own()


@pytest.fixture
def otel(monkeypatch):
    """Sets OTEL_EXPORTER_OTLP_* variables, with no other OTEL_* one left."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name.upper()}", str(value))

    return set_variables
