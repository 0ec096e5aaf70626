"""Checks what followed a fault that no process may need a restart for. It must import nothing from safepoint."""

# Below what a process would take if it kept a whole burst, or every upload.
GROWTH_BYTES_MAX = 384 * 2**20
VERDICT_SECONDS_MAX = 5  # After the claim's own wait.

# The HTTP agent gives up on a try after 2 s and sends it again, so for it a delay is `no_answer`.
_FAILURES = ("Unavailable", "LeaseLost", "unavailable", "lease_lost")


def check_recovery(recovery, told):
    told = [line for line in told if recovery.began <= line["at"] <= recovery.ended]
    for each in recovery.processes:
        if each.worked_after is None:
            yield "not_healed", f"the {each.role} with the process id {each.pid} did no work afterwards"
        if each.grew_bytes > GROWTH_BYTES_MAX:
            yield "unbounded_memory", f"the {each.role} grew by {each.grew_bytes // 2**20} MiB"
    if recovery.only_delays:
        for line in told:
            if line["what"] == "error" and line["type"] in _FAILURES:
                yield "failed_call", f"{line['run']} was given {line['type']}: {line['message']}"
    if own_check := _OWN_CHECKS.get(recovery.kind):
        yield from own_check(recovery.seen, told)


def _gate(seen, told):
    pending_since = {}
    for line in told:
        if line["what"] == "claim" and line["run"] not in seen["runs"]:
            if line["at"] - pending_since.get(line["id"], line["at"]) > VERDICT_SECONDS_MAX:
                yield "stalled_gate", f"{line['run']} waited over {VERDICT_SECONDS_MAX} s more for a verdict"
            if line["status"] == "pending":
                pending_since.setdefault(line["id"], line["at"])


def _uploads(seen, told):
    if kept := seen["statuses"].count(None):
        yield "upload_kept", f"{kept} unfinished uploads were never refused"


def _pause(seen, told):
    if seen["paused"] != [seen["record"]] or seen["stopped"] != [seen["record"]]:
        yield "wrong_pause", f"for {seen['record']}, {seen['paused']} were listed, and {seen['stopped']} stood still"
    if seen["skipped_by"] != [seen["operator"]]:
        yield "wrong_pause", f"the skip of {seen['record']} is on record as by {seen['skipped_by']}"


def _revocation(seen, told):
    if set(seen["statuses"]) != {401}:
        yield "revoked_token_works", f"the gateway's copies answered {seen['statuses']}"


_OWN_CHECKS = {"huge-claim": _gate, "slow-uploads": _uploads, "unreadable-record": _pause, "revoke-token": _revocation}
