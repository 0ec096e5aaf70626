"""The report, as text."""

import statistics
from collections import Counter
from operator import itemgetter

_VIOLATIONS_SHOWN = 30


def render(report):
    parts, lines = report["scenarios"], []
    for name, part in parts.items():
        lines += [f"== {name}, {part['seconds']} s", *_scenario(part), ""]
    lines.append(f"== In all: seed {report['seed']}, {report['seconds']} s")
    totals = Counter()
    for part in parts.values():
        totals.update(part.get("counts", {}))
    lines += _section("Checked", {name.replace("_", " "): count for name, count in totals.items()})
    injected = [each["injected"] for part in parts.values() for each in part.get("faults", {}).values()]
    lines += ["", f"Faults: {sum(injected)}, of {sum(map(bool, injected))} kinds"]
    lines.append(f"Violations: {sum(len(part['violations']) for part in parts.values())}")
    if report["logs"]:
        lines.append(f"The round's logs are in {report['logs']}")
    return "\n".join(lines)


def _scenario(part):
    lines = []
    if faults := part.get("faults"):
        lines += ["", f"{'Fault':<25}{'Injected':>9}   Runs open at the time (least, median)"]
        for kind, each in faults.items():
            live = each["live_runs"] or [0]
            lines.append(f"{kind:<25}{each['injected']:>9}   {min(live)}, {statistics.median(live):g}{_more(each)}")
    lines += _section("Errors that callers were given", part.get("errors"))
    lines += _section("Errors that processes logged", part.get("logged_errors"))
    if "failover" in part:
        lines += ["", *_timings(part["failover"], part["postgres_outage"])]
    violations = part["violations"]
    lines += ["", f"Violations: {len(violations)}"]
    return lines + [f"  {each['kind']} {each['run']}: {each['detail']}" for each in violations[:_VIOLATIONS_SHOWN]]


def _more(fault):
    if fault["in_mid_write"]:
        return f"; {fault['in_mid_write']} with a write in flight"
    if not (processes := fault["processes"]) or any(each["worked_after"] is None for each in processes):
        return ""
    last, largest = (max(processes, key=itemgetter(name)) for name in ("worked_after", "grew_bytes"))
    return (
        f"; all worked again within {last['worked_after']:g} s (last a {last['role']})"
        f"; a {largest['role']} grew most, by {largest['grew_bytes'] // 2**20} MiB"
    )


def _section(title, counts):
    return ["", title, *(f"{count:>9,}  {name}" for name, count in counts.items())] if counts else []


def _timings(failover, outage):
    def verdict(measured):
        return "met" if measured["met"] else "MISSED"

    medians = ", ".join(f"{ms:.2f} ms {when}" for when, ms in outage["median_ms"].items())
    return [
        f"From kill -9 until a waiting process continues: {', '.join(f'{each:.2f}' for each in failover['seconds'])} s",
        f"  target {failover['target_seconds']:g} s: {verdict(failover)}",
        f"Postgres stopped for {outage['seconds']:g} s: {len(outage['errors'])} errors in {outage['boundaries']:,} "
        f"boundaries and {outage['new_runs']:,} new runs",
        f"  median boundary {medians}: {outage['slowdown']:+.0%}",
        f"  target no error and at most {outage['target_slowdown']:+.0%}: {verdict(outage)}",
    ]
