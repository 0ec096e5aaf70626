"""Makes untrusted text safe to print: in a terminal, in JSON and in a CSV file.

A control code can move a terminal's cursor, rewrite its lines or reverse the text around it. Each is shown as an
escape instead of being dropped, so two names that differ by one still look different.
"""

import re

_CODES = (
    r"\x00-\x09\x0b-\x1f\x7f-\x9f"  # C0 without the line feed, DEL and C1.
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Bidirectional marks, overrides and isolates.
    r"\u2028\u2029\u200b\ufeff"  # Line and paragraph separators, and spaces of no width.
    r"\ud800-\udfff"  # Halves of surrogate pairs, which stand for raw bytes in a path or an argument.
)
_IN_TEXT = re.compile(f"[{_CODES}]")
_IN_LINE = re.compile(rf"[\n{_CODES}]")
# Where a spreadsheet would start a formula: at the start of a cell, or after the semicolon that some locales split at.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


def escape_line(text: str) -> str:
    """Write each control code as Python would, line feeds included."""
    return _IN_LINE.sub(_python_escape, text)


def escape_text(text: str) -> str:
    """Like `escape_line`, but keep the line feeds."""
    return _IN_TEXT.sub(_python_escape, text)


def escape_json(document: str) -> str:
    """Escape the control codes that JSON allows in a string. The document parses to the same value."""
    return _IN_TEXT.sub(lambda found: f"\\u{ord(found[0]):04x}", document)


def escape_csv_cell(text: str) -> str:
    """Escape control codes, and put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _FORMULA.sub("'", escape_line(text))


def _python_escape(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
