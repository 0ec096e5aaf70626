"""Finds what a search means: runs, customers, conversations or a contact, all within one tenant."""

import asyncio
import contextlib
import re
import unicodedata
from collections.abc import Awaitable
from dataclasses import dataclass

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.customers.addresses import address_forms, bare_address
from safepoint.core.customers.links import find_match, links_key
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import BadRecord, ConfigError, InvalidArgument, Unavailable
from safepoint.core.limits import NAME_BYTES_MAX
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, RunSelection
from safepoint.pipeline.runtime.logs import log
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.directory import latest_stored_run

SEARCHED_NAMES_MAX = 100
CONVERSATION_RUNS_MAX = 1000


@dataclass(frozen=True, slots=True)
class Found:
    runs: RunSelection
    customers: list[str]  # Known by their profile, by the resolver or by a contact, whether or not they have a run.
    is_complete: bool  # False if a look-up failed, so that finding nothing does not mean that there is nothing.


async def find(connection: Connection, tenant: str, text: str) -> Found:
    backend, tidy, failures = connection.backend, tidied(text), []
    ids = _spellings(text, connection.phone_region)

    async def or_nothing(look_up: Awaitable[list[str]]) -> list[str]:
        try:
            return await look_up
        except (Unavailable, ConfigError) as error:
            log.warning("part of a search failed", error=describe_error(error))
            failures.append(error)
            return []

    profiles = await backend.store.profiles([customer_key(tenant, each) for each in ids])
    customers = [each for each in ids if customer_key(tenant, each) in profiles]
    customers += await or_nothing(_address_owners(connection, tenant, tidy))
    _, named = await backend.store.heads([RunRef(tenant, each).key for each in ids])
    keys = [*named, *await or_nothing(_conversation_runs(backend, tenant, ids))]
    of_contact = await _contact_customer(connection, tenant, tidy)
    # A contact's own run would be lost among its customer's others.
    candidates = sorted({*customers, *ids, *(() if keys else of_contact)})
    selection = RunSelection(keys, candidates, [customer_key(tenant, each) for each in candidates])
    return Found(selection, sorted({*customers, *of_contact}), not failures)


def tidied(text: str) -> str:
    """Return the text without invisible characters and stray spaces, as pasting from a mail or a sheet leaves them."""
    spaced = " ".join(unicodedata.normalize("NFKC", text).split())
    return " ".join("".join(each for each in spaced if unicodedata.category(each) not in ("Cc", "Cf")).split())


def _readings(tidy: str) -> list[str]:
    """Return the text as it is, and as it would be if no space in it was meant."""
    return list(dict.fromkeys([tidy, tidy.replace(" ", "")]))


def _spellings(text: str, region: str | None) -> list[str]:
    """Return the ids that the text may stand for. A conversation is known only by a hash, so each has to be tried."""
    ids = [text, text.strip()]
    for reading in _readings(tidied(text)):
        ids += [reading, reading.lower(), reading.upper(), bare_address(reading) or ""]
        for form in address_forms(reading, region):
            ids += _channel_ids(form) if re.fullmatch(r"\+[0-9]+", form) else [form]
        if "@" in reading:
            ids.append(f"mailto:{reading.lower()}")
    return [each for each in dict.fromkeys(ids) if each and "\0" not in each and len(each.encode()) <= NAME_BYTES_MAX]


def _channel_ids(number: str) -> list[str]:
    """Return the ways in which channels write a number, which is given in E.164."""
    import phonenumbers

    digits = number[1:]
    ids = [number, digits, f"00{digits}", f"{digits}@c.us", f"{digits}@s.whatsapp.net", f"whatsapp:{digits}"]
    ids += [f"{scheme}:{number}" for scheme in ("tel", "sms", "whatsapp")]
    with contextlib.suppress(phonenumbers.NumberParseException):
        parsed, formats = phonenumbers.parse(number), phonenumbers.PhoneNumberFormat
        ids += [phonenumbers.format_number(parsed, each) for each in (formats.INTERNATIONAL, formats.RFC3966)]
        national = phonenumbers.format_number(parsed, formats.NATIONAL)
        ids += [national, re.sub(r"\D", "", national)]
    return ids


async def _address_owners(connection: Connection, tenant: str, tidy: str) -> list[str]:
    for reading in _readings(tidy):
        if owners := await connection.finder.find(tenant, reading):
            return owners
    return []


async def _contact_customer(connection: Connection, tenant: str, tidy: str) -> list[str]:
    """Return the customer of a contact of the last hour. Only Redis has that, and it may lose it at any time."""
    backend = connection.backend
    with contextlib.suppress(Unavailable, ConfigError, BadRecord):
        if match := find_match(backend.keys, tenant, tidy, await backend.hot.contexts.linked(links_key(tenant, tidy))):
            return [match.customer]
    return []


async def _conversation_runs(backend: Backend, tenant: str, ids: list[str]) -> list[str]:
    """Return the keys of the latest runs of each conversation that has one of these ids, whatever its name."""
    salt, by_first_run = await backend.conversation_salt(), dict[str, ConversationRef]()
    for name in await backend.store.run_agents(tenant, SEARCHED_NAMES_MAX):
        with contextlib.suppress(InvalidArgument):  # An agent may have a name that no conversation can.
            conversations = [ConversationRef.of(salt, tenant, name, each) for each in ids]
            by_first_run |= {each.run(1).key: each for each in conversations}
    _, heads = await backend.store.heads(list(by_first_run))  # A run that was removed still has a head.
    found = [by_first_run[key] for key in heads]
    lasts = await asyncio.gather(*(latest_stored_run(backend, each) for each in found))
    return [
        conversation.run(number).key
        for conversation, last in zip(found, lasts, strict=True)
        for number in range(max(1, last - CONVERSATION_RUNS_MAX + 1), last + 1)
    ]
