"""The forms in which phone numbers and e-mail addresses are stored and looked up."""

import contextlib
import re
import unicodedata
from urllib.parse import unquote

from safepoint.core.customers.renumbering import spellings
from safepoint.core.errors import ConfigError
from safepoint.core.limits import NAME_BYTES_MAX

_CHANNEL_PREFIX = re.compile(r"(?:tel|whatsapp|sms|mailto):", re.IGNORECASE)
_SIP = re.compile(r"sips?:([^@;]*)[^@]*@?([^;?]*)", re.IGNORECASE)
_WITH_DISPLAY_NAME = re.compile(r"[^<>]*<([^<>]+)>(?:;.*)?")
# No letters, as the library would read a vendor's id such as "cust-20417" as a number.
_NUMBER = re.compile(r"(\(?\+?[\d\s().\-/\u2010-\u2015]+)(?:;.*|\s(?:x|ext\.?)\s?\d+)?")
# So many digits, with no trunk prefix, are taken for an international number that has lost its plus.
_WITHOUT_PLUS = re.compile(r"[1-9]\d{10,}")
# WhatsApp's own id for an account, which always has its country code.
_WHATSAPP_ID = re.compile(r"(\d+)(?::\d+)?@(?:s\.whatsapp\.net|c\.us)")
_GMAIL = ("gmail.com", "googlemail.com")

# What phone systems send for a withheld number. A match on one would give all such callers one customer.
_WITHHELD_WORDS = re.compile(
    r"(?:anonymous|anonyme?|unknown|restricted|unavailable|notavailable|blocked|private|withheld|hidden|suppressed"
    r"|unidentified)(?:caller|number|callerid)?|(?:caller|number|callerid)(?:withheld|unknown|unavailable|blocked)"
    r"|no(?:number|callerid)|outofarea|payphone|anonymousinvalid|asterisk"  # The last is that PBX's default caller id.
)
# ANONYMOUS, RESTRICTED, UNAVAILABLE, UNKNOWN and BLOCKED, typed on a keypad.
_KEYPAD_NUMBERS = ("266696687", "7378742833", "86282452253", "8656696", "2562533")
# Some carriers put North America's 1 in front, and some send only zeros.
_WITHHELD_DIGITS = re.compile(rf"(?:00|011)?1?(?:{'|'.join(_KEYPAD_NUMBERS)})|0*")
_PUNCTUATION = re.compile(r"[\s+()._\-/\"'\u2010-\u2015]")
_SIP_USER = re.compile(r"(?:sips?|client):([^@:]*)", re.IGNORECASE)
# A SIP address without its scheme, told from an e-mail address by a host that takes no mail.
_SIP_USER_WITHOUT_SCHEME = re.compile(r"([^@]*)@(?:[\w.-]*\.invalid|[\d.]+)(?:[:;].*)?$", re.IGNORECASE)


def bare_address(address: str | None) -> str | None:
    """Return the address without a prefix such as `tel:`, or None if the caller withheld it."""
    bare = _without_prefix(address or "")
    return None if _is_withheld(_unwrapped(bare)) else bare


def normal_address(address: str | None, region: str | None) -> str | None:
    """Return the form in which a profile stores an address, or None for one that can name nobody.

    `region` is where a number with no country code is from. A vendor's customer id stays as it is, case included.
    """
    return next(iter(address_forms(address, region)), None)


def address_forms(address: str | None, region: str | None) -> list[str]:
    """Return every form in which a profile may hold this address, the normal one first.

    Profiles hold hashes, which cannot be converted, so a look-up asks for each form.
    """
    if address is None or len(address) > NAME_BYTES_MAX or _is_withheld(bare := _unwrapped(address)):
        return []
    literal = _literal_form(bare, region)
    if not literal or _is_keypad_word_with_country_code(literal):
        return []
    normal = _whatsapp_number(bare, literal) or literal
    return list(dict.fromkeys([normal, literal, *spellings(normal)]))


def resolver_forms(address: str | None, region: str | None) -> list[str]:
    """Return each form in which the user's own system may hold this address. A withheld one has none.

    That system does not know that Gmail ignores dots, nor that a renumbered phone has two lengths.
    """
    if address is None or (normal := normal_address(address, region)) is None:
        return []
    if "@" in normal and not normal.startswith("sip:"):
        return [re.sub(r"(@[^?\s]*).*", r"\1", _unwrapped(address).lower(), flags=re.DOTALL)]
    return list(dict.fromkeys([normal, *(each for each in spellings(normal) if each.startswith("+"))]))


def _is_withheld(address: str) -> bool:
    """Whether the address, which has no display name and no prefix such as `tel:`, stands for a hidden caller."""
    user = _SIP_USER.match(address) or _SIP_USER_WITHOUT_SCHEME.match(address)
    caller = unquote(user[1] if user else address).partition(";")[0]
    plain = _PUNCTUATION.sub("", caller).lower()
    return bool(_WITHHELD_WORDS.fullmatch(plain) or _WITHHELD_DIGITS.fullmatch(plain))


def _without_prefix(address: str) -> str:
    bare = address.strip()
    return bare[prefix.end() :] if (prefix := _CHANNEL_PREFIX.match(bare)) else bare


def _unwrapped(address: str) -> str:
    """Return the address without a display name, a prefix or invisible characters."""
    text = unicodedata.normalize("NFKC", address)
    if not text.isascii():  # Contact lists wrap numbers in invisible marks of direction.
        text = "".join(each for each in text if unicodedata.category(each) != "Cf")
    named = _WITH_DISPLAY_NAME.fullmatch(text.strip())
    return _without_prefix(named[1] if named else text)


def _literal_form(bare: str, region: str | None) -> str:
    """Return the address as it reads with no knowledge of WhatsApp. Stored hashes rest on this, so do not change it."""
    if sip := _SIP.match(bare):
        user = unquote(sip[1])
        return _phone_number(user, region) or f"sip:{user}@{sip[2].lower()}"
    if "@" in bare:
        return _email_address(bare)
    if number := _NUMBER.fullmatch(bare):
        return _phone_number(bare, region) or re.sub(r"[^\d+]", "", number[1])
    return bare


def _whatsapp_number(bare: str, literal: str) -> str | None:
    """Return the number in E.164, if it is written as WhatsApp does: with its country code and no plus."""
    if account := _WHATSAPP_ID.fullmatch(bare):
        return f"+{account[1]}"
    if not _WITHOUT_PLUS.fullmatch(bare) or literal == f"+{bare}" or is_in_use(literal):
        return None
    return f"+{bare}" if spellings(bare) or is_in_use(f"+{bare}") else None


def _is_keypad_word_with_country_code(number: str) -> bool:
    """Whether a phone system took a withheld caller's digits for a national number."""
    return bool(re.fullmatch(rf"\+\d{{1,3}}(?:{'|'.join(_KEYPAD_NUMBERS)})", number)) and not is_in_use(number)


def is_in_use(number: str) -> bool:
    """Whether the number is in E.164, and in a range that its country has assigned."""
    import phonenumbers

    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(number))
    except phonenumbers.NumberParseException:
        return False


def check_region(region: str | None) -> None:
    if region is not None:
        import phonenumbers

        if region not in phonenumbers.SUPPORTED_REGIONS:
            raise ConfigError(f"SAFEPOINT_PHONE_REGION is {region!r}. Use a country's ISO code, such as US or GB.")


def _phone_number(text: str, region: str | None) -> str | None:
    """Return the number in E.164, or None. Only its length is checked, so ranges newer than the library work."""
    if not (found := _NUMBER.fullmatch(text)):
        return None
    import phonenumbers  # Here, as most agents never need it.

    written = found[1].strip()
    readings = [written if region else re.sub(r"^00", "+", written)]
    readings += [f"+{written}"] if _WITHOUT_PLUS.fullmatch(written) else []
    for reading in readings:
        with contextlib.suppress(phonenumbers.NumberParseException):
            number = phonenumbers.parse(reading, region)
            if phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE:
                return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)
    return None


def _email_address(text: str) -> str:
    local, _, domain = text.lower().partition("@")
    domain = re.split(r"[?\s]", domain)[0]  # A mailto: link's query, or a comment.
    with contextlib.suppress(UnicodeError):
        domain = domain.rstrip(".").encode("idna").decode()
    if domain in _GMAIL:  # Elsewhere, a dot or a tag may make it another person's.
        local, domain = local.partition("+")[0].replace(".", ""), _GMAIL[0]
    return f"{local}@{domain}"
