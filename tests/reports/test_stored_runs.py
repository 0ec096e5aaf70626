import json

from safepoint.adapters.servers import server_backend
from safepoint.admin.migrate import migrate
from safepoint.pipeline.persister.recounting import recount_page
from safepoint.sdk.calls.reporting import read_report
from tests.compatibility import stored


async def test_what_0_1_0_stored_is_counted_without_its_key(settings, tmp_path):
    content = json.loads((stored.FOLDER / "0.1.0/encrypted.json").read_text(encoding="utf-8"))
    with_key = stored.settings_for(settings, "encrypted", tmp_path)
    await stored.load_log(with_key, content)
    await stored.load_rows(with_key, content)
    await migrate(with_key)
    backend = server_backend(settings)
    try:
        before = (await read_report(backend, "default", since="1970-01-01")).total
        await recount_page(backend.store)
        after = (await read_report(backend, "default", since="1970-01-01")).total
    finally:
        await backend.close()

    runs = [each for each in content["rows"]["runs"] if each["tenant"] == "default" and not each["fork"]]
    assert (before.runs, before.uncounted, before.no_person.share) == (len(runs), len(runs), None)
    assert after.uncounted == sum(each["archive_key"] is not None for each in runs) == 1
    counted = {each["key"] for each in runs if each["archive_key"] is None}
    kinds = [each["kind"] for each in content["rows"]["records"] if each["run"] in counted]
    assert (after.handoffs, after.approvals.asked) == (kinds.count("handoff"), kinds.count("proposal")) != (0, 0)
    assert sum(each.calls for each in after.tools) == kinds.count("intent") > 0
