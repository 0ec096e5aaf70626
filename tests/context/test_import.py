"""The import's reading and merging, in memory. test_import_command.py runs the command on real servers."""

import csv
import io
import random
import re
import tracemalloc
from types import SimpleNamespace

import pytest

from safepoint import InvalidArgument, Unavailable
from safepoint.adapters.memory.log import MemoryLog
from safepoint.adapters.memory.store import MemoryStore
from safepoint.admin.profile_import import storing
from safepoint.admin.profile_import.columns import Choices, layout_of
from safepoint.admin.profile_import.dates import DateOrder
from safepoint.admin.profile_import.reading import CrmExport
from safepoint.admin.profile_import.report import Counts, Note
from safepoint.admin.profile_import.spool import open_spool
from safepoint.admin.profile_import.storing import Importer, Options
from safepoint.admin.table import open_table
from safepoint.core.ports import Topic
from safepoint.sdk.client import setup_of

PLAIN = "Id,First Name,Mobile,Email\nsam,Sam,+447700900200,sam@example.com\nlee,Lee,+447700900201,\n"
SAM = {"first_name": "Sam", "mobile": "+447700900200", "email": "sam@example.com"}
BY_HEADING = Choices()


@pytest.fixture
def load(world, tmp_path):
    async def run(text, choices=BY_HEADING, region="GB", dates=None, tenant="default", **options):
        (path := tmp_path / "crm.csv").write_bytes(text.encode())
        with open_table(path, "utf-8-sig", choices.score) as table, open_spool() as spool:
            export = CrmExport(layout_of(table, choices), spool, region, dates)
            counts = Counts(rows=export.read(table, lambda _: None))
            await Importer(setup_of(world.sp).connected(), export, Options(tenant, **options), counts).run(
                lambda _: None
            )
            notes = {each.note: each.first_lines for each in export.notes.all()}
            return SimpleNamespace(counts=counts, layout=export.layout, notes=notes, problems=list(spool.problems()))

    return run


async def profile(world, customer="sam", **options):
    async with world.sp.run(customer=customer, **options) as run:
        return (await run.context()).profile


async def written(world):
    return sum((await setup_of(world.sp).connected().backend.log.ends(Topic.PROFILES)).values())


def places(done):
    return [(each.line, each.column, each.left_out) for each in done.problems]


def one_cell(heading, cell):
    csv.writer(text := io.StringIO()).writerows([["id", "name", heading], ["sam", "Sam", cell]])
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").replace("Id", " ID ").replace("First Name", "FIRST_NAME").replace("Email", "E-mail"),
        "Customer\nExported,Monday\n\n" + PLAIN.replace("\n", "\n,,,\n"),
        PLAIN + '\n\n"My report"\n"Confidential Information - Do Not Distribute"\nGrand Totals (2 records),2,,\n',
        PLAIN.replace("\nlee", "\n\ufeffId,First Name,Mobile,Email\nlee").removesuffix(",\n"),
        PLAIN.replace("sam@example.com", "Sam <SAM@Example.com>").replace("+447700900200", "(07700) 900-200"),
    ],
)
async def test_a_file_gives_the_same_profiles_however_it_was_saved(world, load, text):
    done = await load(text)
    assert (done.counts, done.problems, await profile(world)) == (Counts(rows=2, created=2), [], SAM)
    assert [await world.sp.profiles.find(each) for each in ("sam@example.com", "07700900201")] == [["sam"], ["lee"]]


@pytest.mark.parametrize(
    ("id", "phones", "emails", "others"),
    [
        ("Id", "Phone,MobilePhone,HomePhone,OtherPhone", "Email,Work_Email__c", "AccountId,AssistantPhone,Fax"),
        ("Contact ID", "Phone,Mobile", "Email", "Account ID,Email Opt Out,Contact Owner Email,Asst. Phone"),
        ("Record ID", "Phone Number,Mobile Phone Number", "Email,Additional email addresses", "Email Domain"),
        ("id", "phone", "email", "name,shared_phone_number,organization_id"),
        ("(Do Not Modify) Contact", "Business Phone,Mobile Phone", "Email Address 2", "(Do Not Modify) Row Checksum"),
        ("contactid", "telephone1,mobilephone", "emailaddress1", "donotemail,donotphone,address1_city"),
        ("Account Number", "Téléphone,Tel.", "E-Mail", "Mailing Address"),
    ],
)
async def test_each_crms_headings_are_known(load, id, phones, emails, others):
    layout = (await load(f"{others},{id},{phones},{emails}\n{'x,' * len(others.split(','))}7\n")).layout
    found = [",".join(each.heading for each in layout.columns if each.kind == kind) for kind in ("phone", "email")]
    assert (layout.id_heading, *found) == (id, phones, emails)


@pytest.mark.parametrize(
    ("cell", "region", "field", "note"),
    [
        ("+44 (0)7400 123456", None, "+447400123456", None),
        ("'+447400123456", None, "+447400123456", None),
        ("\u202a+44\u00a07400\u00a0123456\u202c", None, "+447400123456", None),
        ("0044 7400 123456", None, "+447400123456", None),
        ('="07400123456"', "GB", "+447400123456", Note.NATIONAL),
        ("7400123456", "GB", "+447400123456", Note.NATIONAL),
        ("447400123456.0", None, "+447400123456", Note.WITHOUT_PLUS),
        ("4.47400123456E+11", "GB", "+447400123456", Note.WITHOUT_PLUS),
        ("(415) 555-0123", "GB", "+444155550123", Note.UNASSIGNED),
        ("+1 202 555 0123, ext. 4; +447400123456", None, "+12025550123 ext. 4; +447400123456", None),
        *((cell, "GB", None, Note.PLACEHOLDER) for cell in ("N/A", "NULL", "000-000-0000", "unknown", "-")),
    ],
)
async def test_a_number_is_read_and_any_assumption_is_noted(world, load, cell, region, field, note):
    done = await load(one_cell("Phone", cell), region=region)
    assert ((await profile(world)).get("phone"), done.problems) == (field, [])
    assert done.notes[note] == [2] if note else done.notes == {}
    for number in field.split("; ") if field else ():
        assert await world.sp.profiles.find(number) == ["sam"]


@pytest.mark.parametrize(
    ("heading", "cell", "region", "cause"),
    [
        *(("Phone", cell, "GB", "digits are lost") for cell in ("4.48E+11", "4,474E+11", "4.47400000000E+11", "4E+11")),
        ("Phone", "-7400123412", "GB", "subtraction"),
        ("Phone", "#NAME?", "GB", "an error in its place"),
        ("Phone", "447,400,123,456", "GB", "as an amount"),
        ("Phone", "612345678", "IT", "leading zero"),
        ("Phone", "4532123456", "GB", "leading zero or plus"),
        ("Phone", "07400 123456", None, "--region GB"),
        ("Phone", "11987654321", None, "country code"),
        ("Phone", "07400 12", "GB", "too few or too many digits"),
        ("Phone", "+44 7400 12", "GB", "digits for its country"),
        ("Phone", "ring after 5", "GB", "not a phone number"),
        ("Phone", "sam@example.com", "GB", "not a phone number"),
        *(
            ("Email", cell, "GB", "not an e-mail")
            for cell in ("sam", "sam k@example.com", "sam@example,com", "a@b@c.d")
        ),
    ],
)
async def test_a_bad_cell_is_named_and_the_rest_of_its_row_is_imported(world, load, heading, cell, region, cause):
    done = await load(one_cell(heading, cell), region=region)
    assert (places(done), await profile(world)) == ([(2, heading, "cell")], {"name": "Sam"})
    assert cause in done.problems[0].cause and cell not in done.problems[0].cause


@pytest.mark.parametrize(
    ("cells", "dates", "stored", "note"),
    [
        *(([cell], None, "1990-03-01", None) for cell in ("1990/3/1", "01-Mar-1990", "March 1, 1990", "1990-03-01")),
        (["01.03.1990", "15.03.1990"], None, "1990-03-01", None),
        (["3/1/1990 9:15 AM", "3/15/1990"], None, "1990-03-01 9:15 AM", None),
        (["01/03/1990"], DateOrder.DAY_FIRST, "1990-03-01", None),
        (["01/03/1990"], None, "01/03/1990", Note.DATE_ORDER),
        (["01/03/1990", "15/03/1990", "03/15/1990"], None, "01/03/1990", Note.DATE_ORDER),
        *(([cell], None, cell, Note.DATE_CENTURY) for cell in ("01/03/90", "32933")),
        (["31/31/1990"], None, "31/31/1990", None),
        (["Zoe\u0308"], None, "Zo\u00eb", None),
    ],
)
async def test_a_date_is_rewritten_only_where_its_meaning_is_certain(world, load, cells, dates, stored, note):
    done = await load("id;Date of Birth\n" + "".join(f"c{n};{cell}\n" for n, cell in enumerate(cells)), dates=dates)
    assert (await profile(world, "c0"), done.notes) == ({"date_of_birth": stored}, {note: [2]} if note else {})


async def test_bad_rows_are_named_by_line_and_by_row(world, load):
    rows = ['sam,"two\nlines"', ",no id", "1.23457E+15,rounded", "lee,Lee, Jr", f"{'x' * 600},long", "007,Bond"]
    done = await load("\n".join(["id,name", *rows]))
    assert places(done) == [(4, "id", "row"), (5, "id", "row"), (6, None, "row"), (7, "id", "row")]
    assert [each.row for each in done.problems] == [3, 4, 5, 6]
    assert (done.counts, await profile(world, "007")) == (Counts(rows=6, created=2), {"name": "Bond"})


async def test_rows_of_one_id_are_joined_unless_they_disagree(world, load):
    done = await load(PLAIN + "sam,,+447700900202,\nlee,Leigh,+447700900203,\nana,Ana,,sam@example.com\n")
    assert await profile(world) == SAM | {"mobile": "+447700900200; +447700900202"}
    assert (places(done), await profile(world, "lee")) == ([(5, "First Name", "customer")], None)
    assert "line 3" in done.problems[0].cause and (done.notes[Note.REPEATED], done.notes[Note.SHARED]) == ([4], [2])


@pytest.mark.parametrize(
    ("text", "choices", "message"),
    [
        ("id,external_id,phone\n1,2,\n", {}, "could be 'id' or 'external_id'. Name the one"),
        ("name,phone\nSam,1\n", {}, "plainly the customer's id. Its columns are 'name', 'phone'"),
        ("sam,+447700900200\n", {}, "It needs a header"),
        (PLAIN, {"id": "Ref"}, "no column 'Ref'. Its columns are 'Id', "),
        (PLAIN, {"skip": ["Fax"]}, "no column 'Fax'"),
        (PLAIN, {"phones": ["Mobile"], "emails": ["mobile"]}, "two options"),
        ("id,Tier,tier\n1,a,b\n", {}, "columns 2 and 3 would both be the field 'tier'"),
        (PLAIN + 'ana,"Ana,,\nbo,Bo,,\n', {}, "row 4: unexpected end of data"),
        ("id,phone\n", {}, "no customers below its header"),
    ],
)
async def test_an_ambiguous_file_is_refused_before_anything_is_written(world, load, text, choices, message):
    before = await written(world)
    with pytest.raises(InvalidArgument, match=re.escape(message)):
        await load(text, Choices(**choices))
    assert await written(world) == before


async def test_options_name_the_columns_and_the_tenant(world, load):
    text = "Id,Ref,Ring on,Phone,Chat,PIN,\n1,sam,+447700900200,Pixel 9,U-17,1234,stray\n"
    assert {Note.UNMATCHED, Note.UNNAMED} <= (await load(text, dry_run=True)).notes.keys()
    await load(text, Choices("ref", phones=["ring_on"], addresses=["Chat"], skip=["pin", "Id"]), tenant="uk")
    assert await profile(world, tenant="uk") == {"ring_on": "+447700900200", "phone": "Pixel 9", "chat": "U-17"}
    assert [await world.sp.profiles.find("U-17", tenant=each) for each in ("uk", "default")] == [["sam"], []]
    await load(PLAIN.replace("Email", "Notes"), Choices(fields=["First Name"]))
    assert (await profile(world)).keys() == {"first_name", "mobile"}


async def test_a_dry_run_and_a_second_import_write_nothing(world, load):
    before = await written(world)
    assert ((await load(PLAIN, dry_run=True)).counts.created, await written(world)) == (2, before)
    await load(PLAIN)
    assert ((await load(PLAIN)).counts, await written(world)) == (Counts(rows=2, unchanged=2), before + 2)


async def test_an_import_keeps_what_the_file_lacks_unless_it_replaces(world, load, ring):
    await ring()
    await load("id,tier,account status,email\nmira,gold,,mira@example.com\n")
    kept = {"account_status": "active", "tier": "gold", "email": "mira@example.com"}
    assert (await profile(world, "mira"), await world.sp.profiles.find("07700900123")) == (kept, ["mira"])
    refused = await load("id,tier,phone\nmira,silver,4.47E+11\n", replace=True)
    assert (places(refused)[-1], await profile(world, "mira")) == ((2, None, "customer"), kept)
    await load("id,tier\nmira,silver\n", replace=True)
    assert (await profile(world, "mira"), await world.sp.profiles.find("07700900123")) == ({"tier": "silver"}, [])


async def test_a_changed_number_stops_leading_to_the_customer_unless_another_field_has_it(world, load):
    await load("id,mobile,home phone,work phone\nsam,07700900200,07700900201 x5,07700900201\n")
    await load("id,mobile,work phone\nsam,07700900202,07700900203\n")
    assert [await world.sp.profiles.find(f"0770090020{each}") for each in range(4)] == [[], ["sam"], ["sam"], ["sam"]]


async def test_an_erased_customer_comes_back_only_when_asked_for(world, load):
    await load(PLAIN)
    await world.sp.erase("sam")
    done = await load(PLAIN)
    assert (places(done), done.counts.erased, await profile(world)) == ([(2, None, "customer")], 1, None)
    await load(PLAIN, include_erased=True)
    assert ((await load(PLAIN)).problems, await profile(world)) == ([], SAM)


async def test_an_erasure_between_the_imports_read_and_its_write_stands(world, load, monkeypatch):
    statuses = MemoryStore.erasure_statuses

    async def then_erase(store, keys):
        monkeypatch.setattr(MemoryStore, "erasure_statuses", statuses)
        found = await statuses(store, keys)
        await world.sp.erase("sam")
        return found

    monkeypatch.setattr(MemoryStore, "erasure_statuses", then_erase)
    await load(PLAIN)
    assert [await world.sp.profiles.find(each) for each in ("07700900200", "07700900201")] == [[], ["lee"]]


@pytest.mark.parametrize("had_a_profile", [False, True])
@pytest.mark.parametrize("puts", [1, storing._ATTEMPTS])
async def test_a_put_between_the_imports_read_and_its_write_stands(world, load, monkeypatch, had_a_profile, puts):
    profiles, left = MemoryStore.profiles, list(range(puts))
    if had_a_profile:
        await world.sp.profiles.put("sam", account_status="active")

    async def then_put(store, keys):
        found = await profiles(store, keys)
        if left:
            await world.sp.profiles.put("sam", account_status="frozen", number=left.pop())
        return found

    monkeypatch.setattr(MemoryStore, "profiles", then_put)
    done, put = await load(PLAIN), {"account_status": "frozen", "number": 0}
    if puts == 1:
        assert (await profile(world), done.counts, done.problems) == (
            put | SAM,
            Counts(rows=2, created=1, updated=1),
            [],
        )
    else:
        assert (await profile(world), done.counts.updated, places(done)) == (put, 0, [(2, None, "customer")])


async def test_a_limit_that_is_lowered_during_an_import_leaves_out_only_what_is_over_it(world, load, monkeypatch):
    append_all = MemoryLog.append_all

    async def under_a_lower_limit(log, topic, messages):
        world._servers.kafka.value_bytes_max[Topic.PROFILES] = 10_000
        return await append_all(log, topic, messages)

    monkeypatch.setattr(MemoryLog, "append_all", under_a_lower_limit)
    done = await load(f"id,notes\nhuge,{random.Random(0).randbytes(20_000).hex()}\nsam,short\n")
    assert (places(done), done.counts.created, await profile(world)) == ([(2, None, "customer")], 1, {"notes": "short"})


async def test_an_interrupted_import_is_finished_by_running_it_again(world, load, monkeypatch):
    monkeypatch.setattr(storing, "_BATCH_CUSTOMERS_MAX", 1)
    await world.stop("persister")
    with pytest.raises(Unavailable, match="Check the persister"):
        await load(PLAIN, wait_seconds=0.05)
    await world.start("persister")
    assert ((await load(PLAIN)).counts, await profile(world)) == (Counts(rows=2, created=1, unchanged=1), SAM)


async def test_a_profile_that_is_too_large_stops_no_other(world, load):
    world._servers.kafka.value_bytes_max[Topic.PROFILES] = 1_000_000
    addresses = "".join(f"many,,m{each}@example.com\n" for each in range(1001))
    done = await load(f"id,notes,email\nhuge,{'x' * 1_100_000},\nsam,short,\n{addresses}")
    assert (places(done), done.counts.created) == ([(2, None, "customer"), (4, None, "customer")], 1)


def test_reading_holds_no_more_in_memory_for_a_longer_file(tmp_path):
    def peak_bytes(rows):
        (path := tmp_path / "long.csv").write_text("id,notes\n" + "".join(f"{n},{'x' * 2000}\n" for n in range(rows)))
        tracemalloc.start()
        with open_table(path, "utf-8", BY_HEADING.score) as table, open_spool() as spool:
            export = CrmExport(layout_of(table, BY_HEADING), spool, None)
            assert export.read(table, lambda _: None) == sum(1 for _ in export.customers()) == rows
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(4000) < 2 * peak_bytes(200)
