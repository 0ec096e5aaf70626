"""Renders the templates. Every value is escaped, so customers' text stays text."""

import base64
import hmac
import secrets
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from safepoint.apps.console.identity import Viewer
from safepoint.core.log.outcome_words import as_phrase
from safepoint.core.names import key_of
from safepoint.core.reports.wording import cost_text
from safepoint.core.times import to_datetime


def as_text(value: Any) -> str:
    return value if isinstance(value, str) and value else as_json(value)


def as_json(value: Any) -> str:
    line = to_json(value).decode()
    return line if len(line) <= 60 else to_json(value, indent=2).decode()


def relative_time(moment: datetime) -> str:
    """Return text such as "4 min ago" or "in 2 h"."""
    seconds = (moment - datetime.now(UTC)).total_seconds()
    minutes = int(abs(seconds) // 60)
    if minutes < 1:
        return "in under a minute" if seconds > 0 else "just now"
    span = f"{minutes} min" if minutes < 120 else f"{minutes // 60} h" if minutes < 2880 else f"{minutes // 1440} days"
    return f"in {span}" if seconds > 0 else f"{span} ago"


def _stamp(moment: datetime) -> str:
    """Format a time with its zone, if it has one. An agent may give evidence a time without a zone."""
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}".strip()


def as_label(name: str) -> str:
    return name.replace("_", " ").replace("-", " ").capitalize()


def outcome_name(name: str) -> str:
    return {"idle": "Went quiet", "left": "Customer left"}.get(name) or as_label(name)


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def url(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("safepoint.apps.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(url=url, cost_text=cost_text)
_TEMPLATES.filters.update(text=as_text, json=as_json, words=as_label, phrase=as_phrase, percent=_percent)
_TEMPLATES.filters.update(ago=relative_time, stamp=_stamp, instant=to_datetime, outcome=outcome_name)


def render(request: Request, template: str, status: int = 200, **context: Any) -> Response:
    session, viewer = request.session, request.state.viewer
    if "csrf" not in session:
        session["csrf"] = secrets.token_urlsafe(24)
    shared = {
        "viewer": viewer,
        "csrf": session["csrf"],
        "now": datetime.now(UTC),
        "just_saved": "saved" in session and session.pop("saved"),
        "person": viewer and key_of("person", viewer.tenant, viewer.name)[:16],
        "draft_key": viewer and _draft_key(request, viewer),
    }
    return HTMLResponse(_TEMPLATES.get_template(template).render(shared | context), status)


def _draft_key(request: Request, viewer: Viewer) -> str:
    """Return the key with which this person's browser encrypts unsent text. Only their own pages have it.

    A console with no secret has one user, whose text must outlast a restart, so that key rests on no secret.
    """
    secret = request.app.state.site.settings.secret
    material = secret.get_secret_value().encode() if secret else b""
    purpose = f"console.draft {key_of('person', viewer.tenant, viewer.name)}"
    return base64.b64encode(hmac.digest(material, purpose.encode(), "sha256")).decode()
