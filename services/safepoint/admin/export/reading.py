"""Reads a file that `safepoint runs export` wrote. It needs no servers and no key."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from safepoint.core.errors import BadRecord, InvalidArgument
from safepoint.core.log.exported import VERSION, ExportedRun, entries_of

# A line is a whole run, and is read into memory.
LINE_BYTES_MAX = 1024**3

_AGAIN = "Export it again with `safepoint runs export`."


def read_export(path: str | Path) -> Iterator[ExportedRun]:
    """Yield the file's runs, one at a time, each with its hashes checked. An error names the line."""
    try:
        with Path(path).open("rb") as file:
            for number in itertools.count(1):
                if not (line := file.readline(LINE_BYTES_MAX + 1)):
                    return
                try:
                    run = _run_of(line)
                except (BadRecord, InvalidArgument) as error:
                    raise InvalidArgument(f"{path}, line {number}: {error}") from None
                if run:
                    yield run
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.") from None


def _run_of(line: bytes) -> ExportedRun | None:
    if len(line) > LINE_BYTES_MAX:
        raise InvalidArgument(f"it is longer than the limit of {LINE_BYTES_MAX:,} bytes. Take this run out.")
    try:
        text = line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidArgument(
            "it is not UTF-8 text. Unpack the file if it is compressed, or save it as UTF-8."
        ) from None
    if not text:
        return None
    try:
        run = ExportedRun.model_validate_json(text)
    except ValidationError as error:
        raise InvalidArgument(_problem(error)) from None
    try:
        entries_of(run)
    except BadRecord as error:
        raise InvalidArgument(f"{error}. {_AGAIN}") from None
    return run


def _problem(error: ValidationError) -> str:
    first = error.errors(include_url=False)[0]
    if first["type"] == "json_invalid":
        return (
            f"it is not one whole JSON object ({first['msg'].removeprefix('Invalid JSON: ').replace('line 1 ', '')}). "
            f"The file needs a run on each line, in UTF-8, and may have been cut short. {_AGAIN}"
        )
    if first["loc"] == ("v",) and isinstance(first["input"], int) and first["input"] > VERSION:
        return f"its `v` is not {VERSION}, so a later release wrote it. Upgrade safepoint here."
    field = ".".join(map(str, first["loc"]))
    return f"it is not an exported run ({f'`{field}`: ' if field else ''}{first['msg']}). {_AGAIN}"
