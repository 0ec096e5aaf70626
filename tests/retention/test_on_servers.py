"""Real Kafka and Postgres, with a folder and with S3."""

import os

import cramjam
import pytest
from obstore.store import LocalStore

from safepoint import RunErased, Unavailable
from safepoint.apps.console.identity import Role
from safepoint.core.ports import Topic
from tests.console.harness import console_app, person
from tests.privacy.common import CARD, key, tables_holding
from tests.retention.common import all_about, fail, finish, policy
from tests.retention.seaweed import BUCKET, seaweed
from tests.support.pipeline import cli, client, consumers
from tests.support.stores import count_rows, sql, trim_log

PATIENT = {"lease_seconds": 30, "timeout_seconds": 20}


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Ask for it before `pipeline`: starting it blocks the event loop."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with seaweed(tmp_path) as (store, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield store


def changed(settings, **values):
    return type(settings)(**settings.model_dump() | values)


def contents(store):
    paths = [each["path"] for each in store.list().collect() if each["path"].endswith(".zst")]
    return [bytes(cramjam.zstd.decompress(bytes(store.get(path).bytes()))).decode() for path in paths]


async def test_runs_are_archived_to_s3_read_from_it_and_removed(bucket, settings, pipeline, tmp_path, monkeypatch):
    settings = changed(settings, archive_url=f"s3://{BUCKET}/cold", config=tmp_path / "safepoint.toml", **PATIENT)
    settings.config.write_text("[retention]\narchive_after_days = 0\n")
    async with client(settings) as sp:
        await finish(sp, "done")
        await fail(sp, "failed", customer="noor")
        await finish(sp, "elsewhere", tenant="acme")
        before = [await all_about(sp, run_id) for run_id in ("done", "failed")]
        done = await cli(settings, "retention", "run")
        assert (done.status, done.out.splitlines()[-1:]) == (0, ["Purged 0 runs and archived 3."]), done.err

        kinds = {kind for (kind,) in await sql(settings, "SELECT kind FROM records")}
        assert (kinds, len(contents(bucket))) == ({"end", "archive", "claim", "verdict"}, 3)
        # Postgres is rebuilt from the log, and then the log expires.
        tables = ("runs", "records", "claims", "sweeps")
        wipe = ", ".join(f"gone_{table} AS (DELETE FROM {table})" for table in tables)
        await sql(settings, f"WITH {wipe} UPDATE offsets SET next_offset = 0")
        await sp._connected().require_persisted(Topic.CHECKPOINTS, None, 60)
        await trim_log(settings, Topic.CHECKPOINTS)
        assert [await all_about(sp, run_id) for run_id in ("done", "failed")] == before
        async with console_app(settings) as app, person(app, "ada", Role.REVIEWER) as browser:
            assert "account verified" in (await browser.get("/run", params={"id": "done"})).text.lower()
        async with sp.run("next", customer="mira") as run:
            assert (await run.context()).profile == {"last_resolution": "replaced in done"}

        with monkeypatch.context() as patch:
            patch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
            async with client(settings) as locked_out:
                with pytest.raises(Unavailable, match="refused this client"):
                    await locked_out.erase("mira")
        receipt = await sp.erase("mira")
        assert (receipt.runs, receipt.archived, len(contents(bucket))) == (2, 1, 2)

    async with client(settings, policy=policy(purge_after_days=0)) as job:
        assert (await job.apply_retention()).purged == 2
        with pytest.raises(RunErased):
            await job.state("failed")
    assert (contents(bucket), await count_rows(settings, "records"), await tables_holding(settings, CARD)) == (
        [],
        0,
        set(),
    )


async def test_archives_in_a_folder_follow_the_keys(settings, folder, monkeypatch):
    plain = changed(settings, archive_url=folder.as_uri(), **PATIENT)
    first, second = changed(plain, encryption_keys=key("a")), changed(plain, encryption_keys=f"{key('b')},{key('a')}")
    store, archive_all = LocalStore(folder), policy(archive_after_days=0)

    async with consumers(settings, "persister"):
        for run_id, each in (("plain", plain), ("under-a", first)):
            async with client(each, policy=archive_all) as sp:
                async with sp.run(run_id) as run:
                    run.state["card"] = CARD
                    await run.finish()
                await sp.apply_retention()
        assert sorted(CARD in each for each in contents(store)) == [False, True]

        status = (await cli(second, "keys", "status", "--json")).json()
        assert ([each["archives"] for each in status["keys"]], status["unencrypted_archives"]) == ([0, 1], 1)
        assert "archives" in status["keys"][1]["advice"]
        assert (await cli(second, "keys", "reencrypt", "--json")).json()["archives"] == 2
        assert [CARD in each for each in contents(store)] == [False, False]

        monkeypatch.setattr("safepoint.sdk.removal.archiving._STRAY_SECONDS", 0)
        async with client(plain, encryption_keys=key("b")) as sp:
            assert [await sp.state(run_id) for run_id in ("plain", "under-a")] == [{"card": CARD}] * 2
            await sp.apply_retention()
    assert (await count_rows(settings, "sweeps"), len(contents(store))) == (0, 2)
    assert await sql(settings, "SELECT FROM key_uses WHERE key_label LIKE 'a.%' AND cleared_at IS NULL") == []
