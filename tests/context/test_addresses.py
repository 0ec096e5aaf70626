import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safepoint.core.customers.addresses import address_forms, bare_address, check_region, normal_address
from safepoint.core.customers.mentions import Mentions
from safepoint.core.errors import ConfigError

SPELLINGS = {
    ("+447700900123", "GB"): [
        "07700 900123",
        "+44 (0)7700 900-123",
        "(+44) 7700.900.123",
        "0044 7700 900123",
        "447700900123",
        "TEL:+44-7700-900123;ext=12",
        "whatsapp:+447700900123",
        "sip:07700900123@pbx.example;user=phone",
        "sips:%2B447700900123;npdi@pbx.example:5061",
        '"Mira" <sip:+447700900123@pbx.example>;tag=1',
        "\u202a+44\u00a07700\u2011900123\u202c",
        "\uff0b\uff14\uff147700900123",
    ],
    ("+14155550142", "US"): ["(415) 555-0142", "1-415-555-0142", "011 1 415 555 0142", "415.555.0142 ext. 7"],
    ("+14155550142", None): ["+1 415 555 0142", "001 415 555 0142", "14155550142", "sip:+14155550142"],
    ("+447700900123", "US"): ["447700900123"],
    ("07700900123", None): ["07700 900123", "tel:07700-900123"],
    ("mira@xn--bcher-kva.example", None): [
        " MIRA@Bücher.example. ",
        "Okafor, Mira <mira@bücher.example>",
        "mailto:mira@bücher.example?subject=Help",
        "mira@bücher.example (Mira)",
    ],
    ("miraokafor@gmail.com", None): ["Mira.Okafor+bank@googlemail.com"],
}


@pytest.mark.parametrize(("normal", "region"), SPELLINGS)
def test_every_spelling_of_an_address_has_one_form(normal, region):
    spellings = [normal, *SPELLINGS[normal, region]]
    assert {each: normal_address(each, region) for each in spellings} == dict.fromkeys(spellings, normal)


def test_different_addresses_stay_apart():
    addresses = ["a.b@x.example", "ab@x.example", "ab+c@x.example", "cust-20417", "CUST-20417", "20417", "555 0142"]
    addresses += ["+14155550142", "+442155550142", "8100000004417", "sip:1001@a.example", "sip:1001@b.example"]
    assert len({normal_address(each, "US") for each in addresses} - {None}) == len(addresses)


ONE_SUBSCRIBER = [
    ("+52 55 0000 0123", "whatsapp:+5215500000123", "5215500000123", "5215500000123@s.whatsapp.net"),
    ("+54 11 5000 0123", "whatsapp:+5491150000123", "5491150000123:4@s.whatsapp.net"),
    ("+55 31 98000-0123", "whatsapp:+553180000123", "553180000123", "5531980000123@c.us"),
    ("+225 01 41 00 01 23", "whatsapp:+22541000123"),
    ("+225 05 05 00 01 23", "whatsapp:+22505000123"),
    ("+225 07 48 00 01 23", "whatsapp:+22548000123", "22548000123"),
    ("+229 01 97 00 01 23", "whatsapp:+22997000123", "22997000123@c.us"),
    ("+237 6 76 00 01 23", "whatsapp:+23776000123", "23776000123"),
    ("+1 415 555 0142", "whatsapp:14155550142@c.us"),
]


def matches(stored, arrives, region=None):
    return normal_address(stored, region) in address_forms(arrives, region)


@pytest.mark.parametrize("region", [None, "US", "GB", "MX", "BR"])
@pytest.mark.parametrize("spellings", ONE_SUBSCRIBER)
def test_whatsapps_number_matches_the_dialled_one_in_both_directions(spellings, region):
    assert [pair for pair in itertools.product(spellings, repeat=2) if not matches(*pair, region)] == []


@pytest.mark.parametrize(
    ("one", "other", "region"),
    [
        ("+553130000123", "+5531930000123", None),  # A landline, and a mobile.
        ("+2250148000123", "+22548000123", None),  # The old number was another operator's.
        ("+2250148000123", "+2250748000123", None),
        ("+23788000123", "+237688000123", None),  # Freephone, and a mobile.
        ("22997000123", "+2290197000123", None),  # A mobile in Brazil, and one in Benin.
        ("22997000123", "+22997000123", "BR"),
    ],
)
def test_two_subscribers_with_similar_numbers_never_match(one, other, region):
    assert (matches(one, other, region), matches(other, one, region)) == (False, False)


WITHHELD_CALLERS = ["Anonymous", "PRIVATE", "withheld", "Unknown Caller", "No Caller ID", "out-of-area", "0000000000"]
WITHHELD_CALLERS += ["266696687", "7378742833", "17378742833", "86282452253", "865 6696", "2562533", "00266696687"]


@pytest.mark.parametrize("region", [None, "US", "GB"])
def test_a_withheld_caller_is_none_however_it_is_wrapped(region):
    wrappers = ["{}", "+{}", "tel:{};phone-context=x", "whatsapp:+{}", "client:{}", "sip:{}@pbx.example", "{}@10.0.0.1"]
    wrappers += ["SIPS:%2B{};npdi@pbx.example", '"Caller" <sip:{}@pbx.example>;tag=1', "{}@anonymous.invalid"]
    addresses = [None, " ", "tel:", *(each.format(caller) for each in wrappers for caller in WITHHELD_CALLERS)]
    assert [each for each in addresses if bare_address(each) or address_forms(each, region)] == []


def test_withheld_is_seen_through_a_spelling_and_only_there():
    hidden = ['"Anonymous" <sip:anonymous@x.invalid>', "+266 696 687", "+44266696687", "--"]
    assert [normal_address(each, "GB") for each in hidden] == [None] * 4
    assert normal_address("private@x.example", None) == "private@x.example"
    assert normal_address("07378 742833", "GB") == "+447378742833"
    assert bare_address("whatsapp:+44 7700") == "+44 7700"


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text("+0123 ()@.;:<>?%sipteléß\0\u200b", max_size=25) | st.text())
def test_any_text_has_a_form_or_none(text):
    assert normal_address(text, "GB") != ""


def test_an_unknown_region_is_refused():
    with pytest.raises(ConfigError, match="ISO code"):
        check_region("UK")


def test_the_phone_library_is_loaded_only_when_needed():
    check = "import sys, safepoint; sys.exit('phonenumbers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_an_erasure_finds_a_dead_letter_by_whatsapps_spelling_of_the_customers_number():
    mentions = Mentions("t", "mira", [], ["+525500000123"])
    letters = [SimpleNamespace(key=None, headers=[], value=b'{"from": "521550000012%d"' % last) for last in (3, 4)]
    assert [mentions.found_in(letter) for letter in letters] == [True, False]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (b"Write to mira@example.com.", True),
        (rb'{"body": "Thanks,\nmira@example.com\n"', True),
        (b"mira@example.com.au", False),
        (b"nmira@example.com", False),
        (b"a.mira@example.com", False),
    ],
)
def test_an_erasure_finds_an_address_in_a_dead_letters_prose(text, found):
    letter = SimpleNamespace(key=None, headers=[], value=text)
    assert Mentions("t", "mira", [], ["mira@example.com"]).found_in(letter) is found
