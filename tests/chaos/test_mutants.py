"""With a safeguard taken out the checker must object, and with all of them in place it must not."""

import pytest

from tests.chaos.checker import check
from tests.chaos.directed import DIRECTED, eventful_chat, late_write, overtaken_gateway, restored_postgres

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    ("mutant", "objection", "detail"),
    [
        ("no-fence", "lost_boundary", "a caller was told"),
        ("no-parent-rule", "forked_history", "Postgres accepted"),
        ("no-transactional-offsets", "lost_boundary", "Postgres lacks"),
        ("no-read-back", "lost_boundary", "a caller was told"),
        ("no-forwarding", "lost_message", "the messages [1] were accepted"),
        ("no-unseen-rule", "repeated_action", "the bank made 2 of card"),
        ("no-changed-arguments", "made_without_approval", "the bank paid"),
        ("no-idle-ending", "never_ended", "its last events"),
        ("no-new-session", "not_healed", "the persister"),
        ("no-upload-bound", "unbounded_memory", "the gateway"),
        ("no-revocation", "revoked_token_works", "the gateway's copies answered [404, 404]"),
    ],
)
async def test_the_checker_objects_to_a_mutant(chaos_stack, tmp_path, mutant, objection, detail):
    violations = check(await DIRECTED[mutant](chaos_stack, tmp_path / "round", mutant)).violations

    assert any(each.kind == objection and each.detail.startswith(detail) for each in violations), violations


async def test_a_dead_writers_late_step_is_refused(chaos_stack, tmp_path):
    finding = check(await late_write(chaos_stack, tmp_path / "round", mutant=None))

    assert finding.violations == []
    assert finding.counts["records_refused"] >= 1


async def test_an_overtaken_gateway_tells_its_agent_that_the_lease_is_lost(chaos_stack, tmp_path):
    finding = check(await overtaken_gateway(chaos_stack, tmp_path / "round", mutant=None))

    assert finding.violations == []
    assert finding.counts["records_refused"] >= 1
    assert finding.errors["lease_lost"] == 1


async def test_an_eventful_chat_keeps_every_promise(chaos_stack, tmp_path):
    finding = check(await eventful_chat(chaos_stack, tmp_path / "round", mutant=None))

    assert finding.violations == []
    events = ("turns_interrupted", "repeats_of_an_action_stopped", "actions_changed", "messages_forwarded")
    assert all(finding.counts[name] for name in (*events, "idle_endings"))


async def test_a_restored_postgres_is_refilled_from_the_log(chaos_stack, tmp_path):
    assert check(await restored_postgres(chaos_stack, tmp_path / "round", mutant=None)).violations == []
