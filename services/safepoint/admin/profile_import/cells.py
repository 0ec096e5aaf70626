"""Reads ids, phone numbers and e-mail addresses from cells that a spreadsheet may have changed."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from safepoint.admin.profile_import.columns import Kind
from safepoint.admin.profile_import.report import Note
from safepoint.core.customers.addresses import is_in_use, normal_address
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import check_name

# Between the addresses of one field.
SEPARATOR = "; "

_AS_TEXT = "Export the file again and do not save it from a spreadsheet, or format that column as text first."
# How exporters stop a spreadsheet from reading a cell as a number or a formula.
_GUARDED = re.compile(r"=\"(.*)\"|'([\d+=@(-].*)", re.DOTALL)
_SCIENTIFIC = re.compile(r"(\d[.,]\d+)e\+?(\d{1,3})|(\d)e\+(\d{1,3})", re.IGNORECASE)
_WITH_DECIMALS = re.compile(r"([1-9]\d*)[.,]00?")
_WITH_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.00?)?")
_FORMULA_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:REF|VALUE|NUM|NULL|ERROR|DIV/0)!|#+)")
_PLACEHOLDER = re.compile(r"n/?a|none|null|nan|nil|\\n|\(?blank\)?|\(?no value\)?|[-\u2013\u2014?]+", re.IGNORECASE)
_NUMBER_SEPARATOR = re.compile(r"[;,](?!\s*(?:ext|x))|[|\n]|\sor\s|:::|/(?=\s*\+)", re.IGNORECASE)
_EXTENSION = re.compile(r"(.*?\d)[\s,;]*(?:x|ext|extension|#)[.:=]?\s*(\d+)", re.IGNORECASE)
_EMAIL = r"[^\s@<>,;|:\"()]+@[^\s@<>,;|:\"().]+(?:\.[^\s@<>,;|:\"().]+)+"
_ONE_EMAIL = re.compile(rf"(?:[^<>@]*<({_EMAIL})>|(?:mailto:)?({_EMAIL}))(?:[\s,;|:]+|$)", re.IGNORECASE)
_LOOKS_LIKE_AN_ADDRESS = re.compile(rf"{_EMAIL}|'?\+\d[\d ().-]{{8,}}")
_ADDRESS_CELL_CHARS_MAX = 10_000

Notice = Callable[[Note], None]


class BadCell(ValueError):
    """A cell that cannot be imported. The message gives the cause and the next step, and never quotes the cell."""


def read_id(cell: str) -> str:
    customer = _as_typed(cell)
    if not customer or _PLACEHOLDER.fullmatch(customer):
        raise BadCell("it has no id. Fill that in, or remove the row.")
    return _checked(customer, "id")


def looks_like_an_address(cell: str) -> bool:
    return len(cell) < 100 and _LOOKS_LIKE_AN_ADDRESS.fullmatch(cell) is not None


def read_addresses(kind: Kind, cell: str, region: str | None, notice: Notice) -> dict[str, str]:
    """Return each address of a cell: as its field shows it, and in its normal form."""
    if len(cell) > _ADDRESS_CELL_CHARS_MAX:
        raise BadCell(f"it has over {_ADDRESS_CELL_CHARS_MAX:,} characters. Check that row's double quotes.")
    if not (text := _as_typed(cell)):
        return {}
    if _PLACEHOLDER.fullmatch(text) or (len(text) < 100 and normal_address(text, None) is None):
        notice(Note.PLACEHOLDER)
        return {}
    if kind == "phone":
        parts = filter(None, map(str.strip, _NUMBER_SEPARATOR.split(text)))
        return dict(_phone_number(part, region, notice) for part in parts)
    written = _email_addresses(text) if kind == "email" else filter(None, map(str.strip, text.split(";")))
    normal = {each: normal_address(_checked(each, "address"), region) for each in written}
    return {each: form for each, form in normal.items() if form}


def _as_typed(cell: str) -> str:
    """Undo what a spreadsheet does to a number, or raise if that lost digits."""
    text = cell if cell.isascii() else "".join(each for each in cell if unicodedata.category(each) != "Cf").strip()
    if guarded := _GUARDED.fullmatch(text):
        return (guarded[1] or guarded[2] or "").strip()
    if _FORMULA_ERROR.fullmatch(text):
        raise BadCell(f"a spreadsheet has put an error in its place. {_AS_TEXT}")
    if _SCIENTIFIC.fullmatch(text):
        # Some writers pad with zeros, so the last digit must be one that no rounding gives.
        number = Decimal(text.replace(",", "."))
        if number.as_tuple().exponent != 0 or number.as_tuple().digits[-1] == 0:
            raise BadCell(f"a spreadsheet has rounded it to a form such as 4.47E+11, so digits are lost. {_AS_TEXT}")
        return str(number)
    if _WITH_THOUSANDS.fullmatch(text):
        raise BadCell(f"a spreadsheet has written it as an amount, with commas. {_AS_TEXT}")
    return whole[1] if (whole := _WITH_DECIMALS.fullmatch(text)) else text


def _checked(name: str, what: str) -> str:
    try:
        return check_name(name, what)
    except InvalidArgument as error:
        raise BadCell(f"t{str(error)[1:]}") from None


def _phone_number(text: str, region: str | None, notice: Notice) -> tuple[str, str]:
    extension = _EXTENSION.fullmatch(text)
    written = unicodedata.normalize("NFKC", extension[1] if extension else text)
    if re.fullmatch(r"-\d+", written):
        raise BadCell(f"a spreadsheet has taken it for a subtraction. {_AS_TEXT}")
    number = normal_address(written, region) or ""
    if not re.fullmatch(r"\+?\d+", number):
        raise BadCell("it is not a phone number. Correct it, and put a semicolon between two numbers.")
    digits = re.sub(r"\D", "", written)
    has_code = "+" in written or digits.startswith("00")
    if not is_in_use(number):
        if region is None and not has_code and not _is_possible(number):
            raise BadCell("it has no country code. Add one, or name the file's country, such as `--region GB`.")
        if written == digits and not digits.startswith("0"):
            _refuse_if_shortened(digits, number, region)
        if not _is_possible(number):
            country = "its country" if has_code else region
            raise BadCell(f"it has too few or too many digits for {country}. Check them, and its + and country code.")
        notice(Note.UNASSIGNED)
    if not has_code:
        notice(Note.WITHOUT_PLUS if number == f"+{digits}" else Note.NATIONAL)
    return f"{number} ext. {extension[2]}" if extension else number, number


def _is_possible(number: str) -> bool:
    """Whether a number in no known range could be in a newer one, by its length and its first digit."""
    import phonenumbers

    try:
        parsed = phonenumbers.parse(number)
    except phonenumbers.NumberParseException:
        return False
    has_length = phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
    # The library leaves the trunk prefix on a number that would be too short without it.
    region = phonenumbers.region_code_for_country_code(parsed.country_code or 0)
    trunk = phonenumbers.ndd_prefix_for_region(region, True)
    return has_length and not (trunk in ("0", "1") and number.startswith(f"+{parsed.country_code}{trunk}"))


def _refuse_if_shortened(digits: str, number: str, region: str | None) -> None:
    """Raise if digits that are nobody's number as they stand would be one with a zero or a plus in front."""
    readings = {normal_address(start + digits, region) or "" for start in "0+"} - {number}
    if any(map(is_in_use, readings)):
        raise BadCell(f"it seems to have lost a leading zero or plus, as numbers do in a spreadsheet. {_AS_TEXT}")


def _email_addresses(text: str) -> list[str]:
    found, position = [], 0
    while position < len(text):
        if (one := _ONE_EMAIL.match(text, position)) is None:
            raise BadCell("it is not an e-mail address. Correct it, and put a semicolon between two addresses.")
        found.append((one[1] or one[2]).lower())
        position = one.end()
    return found
