import pytest

from tests.support import otlp


@pytest.fixture
def collector(monkeypatch):
    with otlp.collector() as running:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", running.url)
        yield running
