"""Every metric, with its help text. The page has a section for each commented group in safepoint/metrics.py."""

import inspect
import re
from collections import defaultdict

from prometheus_client import Counter, Gauge, Histogram

from safepoint import metrics
from tests.compatibility.surface.listing import code, table

_INTRODUCTION = f"""# Metrics

[Monitoring](../operations/monitoring.md) says how to collect these. No label names a run, a customer or a tenant. The
names that you choose are capped at {metrics.CONVERSATION_NAMES_MAX} conversations, {metrics.OUTCOME_NAMES_MAX} outcomes
and {metrics.MODEL_NAMES_MAX} models. The counters put any further names under `(other)`.

Counters start again with their process, and work that is repeated after a crash or a restore is counted again."""


def add_to(listing):
    values = _label_values()
    blocks = [_INTRODUCTION]
    for heading, group in _groups().items():
        rows = []
        for metric in group:
            (family,) = metric.describe()
            listing.fact("metric", family.name, family.type, "by", sorted(metric._labelnames))
            labels = []
            for label in metric._labelnames:
                known = values[metric, label]
                for value in known:
                    listing.fact("metric", family.name, f"{label}={value}")
                labels.append(f"{code(label)}: {', '.join(known)}" if known else code(label))
            name = family.name + ("_total" if family.type == "counter" else "")
            rows.append((code(name), family.type, "; ".join(labels), family.documentation))
        blocks += [f"## {heading}", table(["Metric", "Type", "Labels", "Meaning"], rows)]
    listing.page("metrics.md", blocks)


def _groups():
    """Return the metrics under each heading. A heading is the first clause of the comment that begins a group."""
    groups, heading = defaultdict(list), None
    for comment, name in re.findall(r"\n\n# ([^.,\n]+)|\n(\w+) = ", inspect.getsource(metrics)):
        heading = comment or heading
        if isinstance(metric := getattr(metrics, name, None), Counter | Gauge | Histogram):
            groups[heading].append(metric)
    return groups


def _label_values():
    """Return the values that each metric's labels are declared with, in order."""
    found = defaultdict(dict)
    for metric, values in (each for owned in metrics._known.values() for each in owned):
        for label, value in zip(metric._labelnames, values, strict=True):
            found[metric, label][str(value)] = None
    return found
