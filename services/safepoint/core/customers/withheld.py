"""Recognises what carriers and phone systems send in place of a caller's number.

Every withheld caller shares these, so a match on one would give them all one customer.
"""

import re
from urllib.parse import unquote

_WORDS = re.compile(
    r"(?:anonymous|anonyme?|unknown|restricted|unavailable|notavailable|blocked|private|withheld|hidden|suppressed"
    r"|unidentified)(?:caller|number|callerid)?|(?:caller|number|callerid)(?:withheld|unknown|unavailable|blocked)"
    r"|no(?:number|callerid)|outofarea|payphone|anonymousinvalid|asterisk"  # The last is that PBX's default caller id.
)
# ANONYMOUS, RESTRICTED, UNAVAILABLE, UNKNOWN and BLOCKED, typed on a keypad.
KEYPAD_NUMBERS = ("266696687", "7378742833", "86282452253", "8656696", "2562533")
# Some carriers put North America's 1 in front, and some send only zeros.
_DIGITS = re.compile(rf"(?:00|011)?1?(?:{'|'.join(KEYPAD_NUMBERS)})|0*")
_PUNCTUATION = re.compile(r"[\s+()._\-/\"'\u2010-\u2015]")
_SIP_USER = re.compile(r"(?:sips?|client):([^@:]*)", re.IGNORECASE)
# A SIP address without its scheme, told from an e-mail address by a host that takes no mail.
_SIP_USER_WITHOUT_SCHEME = re.compile(r"([^@]*)@(?:[\w.-]*\.invalid|[\d.]+)(?:[:;].*)?$", re.IGNORECASE)


def is_withheld(address: str) -> bool:
    """Whether the address, which has no display name and no prefix such as `tel:`, stands for a hidden caller."""
    user = _SIP_USER.match(address) or _SIP_USER_WITHOUT_SCHEME.match(address)
    caller = unquote(user[1] if user else address).partition(";")[0]
    plain = _PUNCTUATION.sub("", caller).lower()
    return bool(_WORDS.fullmatch(plain) or _DIGITS.fullmatch(plain))
