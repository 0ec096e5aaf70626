"""Checks each request's host and origin, and adds the security headers to each response."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from safepoint.apps.console.settings import LOOPBACK

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_OWN_PAGES = ("same-origin", "none")  # What a browser says in Sec-Fetch-Site. The form's token is checked as well.


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, address: str) -> None:
        self._app = app
        self._hosts = {*LOOPBACK, urlsplit(address).hostname}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_headers = Headers(scope=scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # A stored page could show a conclusion to the next person at this browser.
                headers["Cache-Control"] = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                if _came_by_https(request_headers):
                    _mark_cookie_secure(headers)
            await send(message)

        app = self._app
        if scope["path"] == "/healthz":  # A probe names the copy's own address as the host.
            app = PlainTextResponse("ok")
        elif _host_name(request_headers.get("host", "")) not in self._hosts:
            app = PlainTextResponse("The console does not answer to this host name. See SAFEPOINT_CONSOLE_URL.", 400)
        elif scope["method"] == "POST" and request_headers.get("sec-fetch-site", "none") not in _OWN_PAGES:
            app = PlainTextResponse("The console takes forms only from its own pages. Nothing was saved.", 403)
        await app(scope, receive, send_with_headers)


def _came_by_https(headers: Headers) -> bool:
    """Return whether a proxy says that it ended TLS. A client that lies about this only locks itself out."""
    return headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower() == "https"


def _mark_cookie_secure(headers: MutableHeaders) -> None:
    """Cover a proxy on the console's own machine, which reaches it on loopback with SAFEPOINT_CONSOLE_URL not set."""
    if (cookie := headers.get("set-cookie")) and not cookie.endswith("; secure"):
        headers["set-cookie"] = f"{cookie}; secure"


def _host_name(header: str) -> str:
    name, colon, port = header.lower().rpartition(":")
    return (name if colon and port.isdecimal() else header.lower()).removeprefix("[").removesuffix("]")
