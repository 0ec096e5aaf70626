import subprocess
import sys

TESTS = """
import sys

import pytest


def test_nothing_is_imported_until_it_is_used():
    assert "pytest_safepoint" in sys.modules and "safepoint" not in sys.modules


@pytest.mark.asyncio
async def test_the_fixture_is_there(world):
    from safepoint.testing import record

    async with world.sp.run("case") as run:
        await run.effect("order", lambda idempotency_key: record("order"))
    assert len(world.side_effects) == 1
"""


def test_the_fixture_needs_no_configuration(tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
