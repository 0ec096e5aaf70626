"""The stored sample always loads, and a damaged file is refused with its line."""

import gzip
import json

import pytest
from jsonschema import Draft7Validator

from safepoint import InvalidArgument
from safepoint.admin.export import reading
from safepoint.admin.export.reading import read_export
from safepoint.core.conversation.history import History
from safepoint.core.log.exported import records_of
from schemas.events import exported_run_schema
from tests.export.common import SAMPLE

TEXT = SAMPLE.read_text(encoding="utf-8")
LINES = [json.loads(each) for each in TEXT.splitlines()]


def second(**changes):
    return f"{json.dumps(LINES[0])}\n{json.dumps(LINES[1] | changes)}\n".encode()


def test_the_sample_fits_the_schema_and_its_records_give_its_messages():
    for line in LINES:
        Draft7Validator(exported_run_schema()).validate(line)
    runs = list(read_export(SAMPLE))
    assert [(each.agent, each.withheld) for each in runs] == [("support", True), ("support", False), (None, False)]
    assert History.of(records_of(runs[1])).whole_transcript() == runs[1].messages


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
        "\n".join(json.dumps(each | {"score": 1}, sort_keys=True) for each in LINES),
    ],
    ids=["windows", "rewritten"],
)
def test_a_file_that_another_program_saved_reads_the_same(tmp_path, text):
    (path := tmp_path / "runs.jsonl").write_bytes(text.encode())
    assert list(read_export(path)) == list(read_export(SAMPLE))


RECORDS = LINES[1]["records"]
DAMAGED = {
    "line 2: it is not one whole JSON object": second()[:-50],
    "line 1: it is not UTF-8": gzip.compress(second()),
    "line 2: its `v` is not 1": second(v=2),
    "line 1: it is not an exported run .`v`": b'{"messages": []}',
    "line 2: wrong_hash": second(records=[each.replace("kettle", "toaster") for each in RECORDS]),
    "line 2: broken_chain: record 1 ": second(id="another"),
    "line 2: broken_chain: record": second(records=RECORDS[:4] + RECORDS[7:]),
    "line 2: broken_chain: .* lacks its last": second(records=RECORDS[:4]),
}


@pytest.mark.parametrize("problem", DAMAGED)
def test_a_damaged_file_is_refused_with_its_line_and_no_content(tmp_path, problem):
    (path := tmp_path / "runs.jsonl").write_bytes(DAMAGED[problem])
    with pytest.raises(InvalidArgument, match=problem) as refusal:
        list(read_export(path))
    assert "kettle" not in str(refusal.value)


def test_a_missing_file_and_an_endless_line_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InvalidArgument, match="No such file"):
        list(read_export(tmp_path / "none.jsonl"))
    monkeypatch.setattr(reading, "LINE_BYTES_MAX", 100)
    with pytest.raises(InvalidArgument, match="line 1: it is longer than the limit"):
        list(read_export(SAMPLE))
