from typing import Annotated

import typer

from safepoint.cli.common import Actor, Tenant, Yes, actor_or_user, confirm, with_resolver
from safepoint.cli.output import JsonFlag, errors, report
from safepoint.core.names import DEFAULT_TENANT
from safepoint.sdk.removal.erasure import Receipt


def erase(
    customer: Annotated[str, typer.Option(help="The customer's id.", metavar="ID")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Yes = False,
    wait: Annotated[float, typer.Option(help="Seconds that the persister may take to catch up.")] = 60,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Remove everything about a customer, for good, and print a receipt. If it is stopped, run it again."""

    def call(dry_run: bool) -> Receipt:
        return with_resolver(
            lambda sp: sp.erase(customer, dry_run=dry_run, actor=actor_or_user(actor), wait=wait), tenant
        )

    if not (dry_run or yes):
        confirm(f"This erases {_describe_counts(call(dry_run=True))}, and cannot be undone. ", "Nothing was erased.")
    receipt = call(dry_run)
    report(receipt, _summary(receipt), as_json)
    if receipt.anonymous_runs and not as_json:
        errors.print(
            f"Runs that name no customer, which an erasure cannot find: {receipt.anonymous_runs:,}. "
            "If one of them is this customer's, remove it with `sp.delete`."
        )


def _describe_counts(receipt: Receipt) -> str:
    counts = {"run": receipt.runs, "fork": receipt.forks, "profile": receipt.profiles}
    counts["dead letter"] = receipt.dead_letters
    *others, last = (f"{count:,} {name}{'' if count == 1 else 's'}" for name, count in counts.items())
    archived = f" ({receipt.archived:,} of the runs and forks in the archive)" if receipt.archived else ""
    return f"{', '.join(others)} and {last}{archived}"


def _summary(receipt: Receipt) -> str:
    if receipt.dry_run:
        return f"This would erase {_describe_counts(receipt)}. Nothing was erased."
    if receipt.kafka_expires_by is None:
        kafka = "Kafka keeps its copies for ever, as a topic has no retention."
    else:
        kafka = f"The last copy in Kafka expires by {receipt.kafka_expires_by:%Y-%m-%d %H:%M} UTC."
    return f"Erased {_describe_counts(receipt)}. Receipt {receipt.id}. {kafka}"
