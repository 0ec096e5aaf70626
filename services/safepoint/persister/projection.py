"""From a batch of the log to rows. Pure."""

from safepoint.core.customers import Profile, address_key, customer_key
from safepoint.core.events import Record
from safepoint.core.head import Head, Stage, accept, rejection
from safepoint.core.names import RunRef
from safepoint.core.ports import Changes, ProfileRow, ReviewRow, RunRow, entry_at


def add_record(changes: Changes, heads: dict[str, Head], key: str, record: Record) -> None:
    run = changes.runs.get(key)
    if run is None:
        run = RunRow(RunRef(record.header.tenant, record.header.run), heads.get(key) or Head())
    head = run.head
    if why := rejection(head, record.header):
        changes.rejected.append((key, record, why))
        return
    for subject in accept(head, record):
        if subject.stage is Stage.HELD and not head.fork:
            changes.reviews[subject.id] = ReviewRow(run.ref, subject)
    changes.runs[key] = run
    changes.entries.append((key, entry_at(head, record)))


def add_profile(changes: Changes, profile: Profile, raw: bytes) -> None:
    key = customer_key(profile.tenant, profile.customer)
    addresses = [address_key(profile.tenant, address) for address in profile.addresses]
    changes.profiles[key] = ProfileRow(key, profile.tenant, profile.customer, addresses, raw)
