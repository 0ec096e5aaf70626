import csv
import json

from tests.support.pipeline import cli

EXPORT = """Contact ID;Account Status;Mobile;Email
sam;active;07400 123456;sam@example.com
lee;closed;4,47E+11;lee@example.com
"""


async def test_an_export_is_imported_and_its_problems_are_named(sp, settings, pipeline, tmp_path):
    export, problems = tmp_path / "crm.csv", tmp_path / "problems.csv"
    export.write_text(EXPORT + ";no id;;\n" * 100)
    command = ("profiles", "import", export, "--region", "gb")

    tried = await cli(settings, *command, "--dry-run")
    assert tried.status == 1 and "Line 3, column 'Mobile': cell left out, as a spreadsheet has rounded" in tried.out
    assert "And 1 more" in tried.out and "2 new" in tried.out
    assert await sp.profiles.find("sam@example.com") == []

    done = json.loads((await cli(settings, *command, "--json", "--problems", problems)).out)
    assert (done["rows"], done["created"], done["problem_count"], len(done["problems"])) == (102, 2, 101, 100)
    assert [(each["kind"], each["first_lines"]) for each in done["notes"]] == [("national", [2])]
    listed = list(csv.DictReader(problems.read_text("utf-8-sig").splitlines()))
    assert (len(listed), listed[-1]["line"], listed[-1]["column"]) == (101, "103", "Contact ID")

    await sp.contacts.send("call", address="tel:+447400123456")
    assert (await sp.contacts.context("call", wait=60)).customer == "sam"
    assert (await cli(settings, "profiles", "find", "LEE@example.com", "--json")).json() == {"customers": ["lee"]}

    export.write_text(EXPORT.replace("4,47E+11", "+44 7400 123457"))
    again = (await cli(settings, *command, "--json")).json()
    assert (again["updated"], again["unchanged"]) == (1, 1)
