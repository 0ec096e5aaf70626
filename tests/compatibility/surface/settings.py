"""Every variable that safepoint reads. The names and defaults come from the code, and the meanings from a file here."""

import tomllib
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import SecretStr

from safepoint.apps.console.settings import ConsoleSettings
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks.settings import SourceSettings, load_source
from safepoint.gateway.webhooks.vendors import VENDORS
from safepoint.pipeline.notifier.settings import NotifierSettings
from safepoint.pipeline.runtime.monitoring import MetricsSettings
from safepoint.pipeline.tracer.otlp_settings import OtlpSettings
from safepoint.settings import Settings
from tests.compatibility.surface.listing import code, table

GROUPS = {
    "Every client and service": [Settings],
    "Metrics and health checks": [MetricsSettings],
    "The gateway": [GatewaySettings],
    "The console": [ConsoleSettings],
    "The notifier": [NotifierSettings],
    "The tracer": [OtlpSettings],
}
_TEXT = tomllib.loads(Path(__file__).with_name("settings.toml").read_text(encoding="utf-8"))
_COLUMNS = ["Variable", "Default", "Meaning"]


def add_to(listing):
    blocks = ["# Settings", _TEXT["introduction"]]
    for title, groups in GROUPS.items():
        rows = [_row(listing, group, name, group.variable(name)) for group in groups for name in group.model_fields]
        blocks += [f"## {title}", table(_COLUMNS, rows)]
    for source in (type(load_source(each)) for each in VENDORS):
        rows = [_row(listing, source, n, f"SAFEPOINT_GATEWAY_SOURCE_{n.upper()}") for n in SourceSettings.model_fields]
    sources = ", ".join(code(each.upper().replace("-", "_")) for each in VENDORS)
    blocks += ["## Contact centres' webhooks", f"`SOURCE` is one of {sources}.", table(_COLUMNS, rows)]
    others = [(code(name), meaning) for name, meaning in _TEXT["others"].items()]
    listing.page("settings.md", [*blocks, "## Others", table(["Variable", "Meaning"], others)])


def _row(listing, group, name, shown):
    field, variable = group.model_fields[name], group.variable(name)
    default = "" if field.default is None or isinstance(field.default, SecretStr) else str(field.default)
    default = default.lower() if isinstance(field.default, bool) else default
    listing.fact("setting", variable, *(["=", default] if default else []))
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    for choice in choices:
        listing.fact("setting", variable, "takes", choice)
    return code(shown), code(default), f"{_TEXT['meanings'][shown]} {', '.join(map(code, choices))}"
