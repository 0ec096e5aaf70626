import pytest

from tests.chaos.rig import proxied_stack


@pytest.fixture(scope="package")
def chaos_stack():
    with proxied_stack(brokers=1) as stack:
        yield stack
