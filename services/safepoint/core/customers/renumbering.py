"""Phone numbers that one subscriber has in two lengths.

A WhatsApp account keeps the number that it was opened with, so it differs from the number in a CRM wherever a country
has since added or dropped digits. Each rule covers only ranges in which the shorter number is nobody else's.
"""

import re

# The longer number is the three parts together: a start, extra digits and the rest. The shorter one lacks the extra.
_RULES = (
    (r"\+?52", "1", r"[2-9]\d{9}"),  # Mexico dropped the 1 of mobiles.
    (r"\+?54", "9", r"[1-3]\d{9}"),  # Argentina's 9 is dialled for calls to a mobile, and not for texts.
    (r"\+?55[1-9]{2}", "9", r"[6-9]\d{7}"),  # Brazil's ninth digit. Landlines begin with 2 to 5, and have none.
    (r"\+?225", "01", r"[04-9][0-3]\d{6}"),  # Côte d'Ivoire's prefix is the operator's: Moov,
    (r"\+?225", "05", r"[04-9][4-6]\d{6}"),  # MTN,
    (r"\+?225", "07", r"[04-9][7-9]\d{6}"),  # and Orange.
    (r"\+229", "01", r"[24-69]\d{7}"),  # Benin. Without its plus, the shorter number is a mobile in Brazil.
    (r"\+?237", "6", r"(?!88)[5-9]\d{7}"),  # Cameroon, where 88 begins a freephone number.
)
_PATTERNS = [(re.compile(f"({start})(?:{extra})?({rest})"), extra) for start, extra, rest in _RULES]


def spellings(number: str) -> list[str]:
    """Return every spelling of a renumbered phone number, with and without a plus. Any other text has none."""
    for pattern, extra in _PATTERNS:
        if found := pattern.fullmatch(number):
            start, rest = found[1].removeprefix("+"), found[2]
            written = (f"{plus}{start}{middle}{rest}" for plus in ("+", "") for middle in (extra, ""))
            return [each for each in written if pattern.fullmatch(each)]
    return []
