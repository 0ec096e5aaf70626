"""The context of a request from a signed-in person, and the checks that every page shares."""

import functools
import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from safepoint.apps.console.freshness import Freshness
from safepoint.apps.console.identity import Viewer
from safepoint.apps.console.rendering import render, url
from safepoint.apps.console.sessions import Sessions
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.sdk.calls.reviews import Reviews
from safepoint.sdk.connection import Connection

_FORM_BYTES_MAX = 1024 * 1024
# The session's cookie stores the address to return to, as JSON, and nginx refuses headers over 4 KB.
_RETURN_CHARS_MAX = 1000


@dataclass(frozen=True, slots=True)
class Site:
    connection: Connection
    settings: ConsoleSettings
    secret: str
    address: str
    tenant: str  # For single sign-on, unless the ID token names a tenant.
    sessions: Sessions
    freshness: Freshness = field(default_factory=Freshness)


class Visit:
    """A signed-in person's request. Its calls use the viewer's tenant: no page takes a tenant from the request."""

    def __init__(self, request: Request, viewer: Viewer, form: dict[str, str]) -> None:
        self.request, self.viewer, self.form = request, viewer, form
        self.site = site_of(request)
        self.backend = self.site.connection.backend
        self.reviews = Reviews(lambda: self.site.connection, viewer.tenant)

    def query(self, name: str) -> str | None:
        return self.request.query_params.get(name) or None

    @property
    def filters(self) -> dict[str, str | None]:
        """Return the queue's filters. Each link and form carries them, so the next review is of the same kind."""
        return {name: self.query(name) for name in ("kind", "escalated")}

    def render(self, template: str, status: int = 200, **context: Any) -> Response:
        return render(self.request, template, status, filters=self.filters, stale=self.site.freshness.stale, **context)

    def go_to(self, path: str) -> Response:
        return redirect(url(path, **self.filters))


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


def signed_in(page: Callable[[Visit], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
    """Make an endpoint of `page`, which redirects to the sign-in page if nobody is signed in."""

    @functools.wraps(page)
    async def endpoint(request: Request) -> Response:
        if request.method == "POST":
            await _read_form(request)  # First, so that an error's page can give back what was typed.
        if request.state.unchecked:
            raise request.state.unchecked
        if (viewer := request.state.viewer) is None:
            return _ask_to_sign_in(request)
        return await page(Visit(request, viewer, await checked_form(request) if request.method == "POST" else {}))

    return endpoint


def _ask_to_sign_in(request: Request) -> Response:
    """Remember where to return to. A review's form is answered with a page that keeps what was typed."""
    session, path = request.session, request.url.path
    session.pop("skipped", None)  # Signing in needs the room.
    is_answer = request.method == "POST" and path.endswith(("/assess", "/decide"))
    wanted = (path.rpartition("/")[0] if is_answer else path) + (f"?{request.url.query}" if request.url.query else "")
    # The queue reloads by itself, and must not take the place of a form in another tab.
    is_wanted = is_answer or (request.method == "GET" and (path != "/" or "return_to" not in session))
    if is_wanted and len(json.dumps(wanted)) <= _RETURN_CHARS_MAX:
        session["return_to"] = wanted
    if is_answer:
        raise HTTPException(401, "You are signed out. Signing in brings you back to this form.")
    return redirect("/sign-in")


async def _read_form(request: Request) -> dict[str, str]:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _FORM_BYTES_MAX or "transfer-encoding" in request.headers:
        raise HTTPException(413, "A form may hold at most 1 MB, and must state its length.")
    async with request.form(max_files=0) as posted:
        # Browsers send every line break as CRLF.
        request.state.form = form = {name: str(value).replace("\r\n", "\n") for name, value in posted.items()}
    return form


async def checked_form(request: Request) -> dict[str, str]:
    """Return the posted fields, after checking the form's size and its CSRF token."""
    form, expected = await _read_form(request), request.session.get("csrf")
    if not expected or not secrets.compare_digest(form.get("csrf", "").encode(), expected.encode()):
        raise HTTPException(403, "This form is from an earlier sign-in, or another person's. Open the page again.")
    return form
