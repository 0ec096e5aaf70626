import pytest
from typer.testing import CliRunner

from safepoint import ConfigError, Status
from safepoint.cli.retention import app
from safepoint.common.policy_file import load_policy


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "safepoint.toml").write_text(text)
        return load_policy(path)

    return load


def test_the_most_specific_table_sets_each_period(load):
    policy = load("""
        [retention]
        archive_after_days = 30
        purge_after_days = 2555
        failed.purge_after_days = 90
        [retention.tenants.acme]
        purge_after_days = 365
        canceled = { purge_after_days = 0, archive_after_days = "never" }
    """).with_contracts({})
    days = policy.retention.days_for
    assert [days("default", Status.COMPLETED), days("default", Status.FAILED)] == [(30, 2555), (30, 90)]
    assert [days("acme", Status.FAILED), days("acme", Status.CANCELED)] == [(30, 365), (None, 0)]
    assert load("").retention.days_for("default", Status.FAILED) == (None, None)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[retension]", "the nearest is retention"),
        ("[retention]\npurge_after_day = 1", "retention.purge_after_day: .* the nearest is purge_after_days"),
        ("[retention.tenants.acme.cancelled]", "retention.tenants.acme.cancelled: .* the nearest is canceled"),
        ("[retention.tenants.acme.failed]\nx = 1", "only archive_after_days, purge_after_days"),
        ("[retention.working]", "no such setting"),
        ("[retention]\nfailed = 30", "retention.failed: expected a table"),
        *((f"[retention]\npurge_after_days = {bad}", "number of days") for bad in ("-1", '"30"', "false", "nan", "[]")),
    ],
)
def test_a_mistake_is_named(load, text, advice):
    with pytest.raises(ConfigError, match=advice):
        load(text)


def test_with_no_policy_the_command_needs_no_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("safepoint.cli.retention.with_client", lambda *_: pytest.fail("it connected"))
    done = CliRunner().invoke(app, [])
    assert (done.exit_code, "no retention policy" in done.output) == (0, True)
