"""Builds the console's application: its routes, sessions and error pages."""

from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from safepoint.apps.console import answering, calibration, next_review, queue, review, run_page, runs, sign_in
from safepoint.apps.console.overview import page as overview
from safepoint.apps.console.rendering import render
from safepoint.apps.console.security import SecurityMiddleware
from safepoint.apps.console.sessions import ViewerMiddleware
from safepoint.apps.console.visit import Site
from safepoint.common.error_text import describe_error
from safepoint.core.errors import InvalidArgument, NotFound, RunErased, SafepointError
from safepoint.core.names import key_of
from safepoint.pipeline.runtime.logs import log

_TITLES = {
    400: "That did not work",
    401: "Signed out",
    403: "Not sent",
    404: "Not found",
    503: "Not available",
}


def build_app(site: Site) -> ASGIApp:
    routes = [
        Route("/", queue.show),
        Route("/next", next_review.go_to_next),
        Route("/reviews/{id}", review.show),
        Route("/reviews/{id}/assess", answering.assess, methods=["POST"]),
        Route("/reviews/{id}/decide", answering.decide, methods=["POST"]),
        Route("/reviews/{id}/viewer", review.note_viewer, methods=["POST"]),
        *(Route(f"/reviews/{{id}}/{form}", answering.back_to_review) for form in ("assess", "decide", "viewer")),
        Route("/overview", overview.show),
        Route("/runs", runs.list_runs),
        Route("/search", runs.search, methods=["GET", "POST"]),
        Route("/run", run_page.show),  # The id is in the query, as it may hold any character.
        Route("/calibration", calibration.show),
        Route("/sign-in", sign_in.with_token, methods=["GET", "POST"]),
        Route("/sign-out", sign_in.sign_out, methods=["GET", "POST"]),
        Mount("/static", StaticFiles(packages=[("safepoint.apps.console", "static")])),
    ]
    if site.settings.oidc_issuer:
        provider = sign_in.Provider(site.settings, site.tenant, f"{site.address}/oidc/callback")
        routes += [Route("/oidc/start", provider.start), Route("/oidc/callback", provider.finish)]
    secure = site.address.startswith("https:")
    # Cookies ignore the port, so two consoles on one host need two names.
    cookie = "__Host-safepoint" if secure else f"safepoint-{key_of(site.address)[:8]}"
    sessions = Middleware(SessionMiddleware, site.secret, session_cookie=cookie, max_age=None, https_only=secure)
    app = Starlette(
        routes=routes,
        middleware=[sessions, Middleware(ViewerMiddleware, site.sessions)],
        exception_handlers={HTTPException: _error_page, SafepointError: _error_page},
    )
    app.router.redirect_slashes = False
    app.state.site = site
    return SecurityMiddleware(app, site.address)


async def _error_page(request: Request, error: Exception) -> Response:
    """Show the error. If it ended a review's form, also say whether that was saved, and give its text back."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, NotFound):
        status, message = 404, "Your tenant has nothing by this id. Check the link, or start from the queue."
    elif isinstance(error, RunErased):
        status, message = 410, "This run was removed, and its content is gone."
    elif isinstance(error, InvalidArgument):
        status, message = 400, str(error)
    else:
        log.warning("request_failed", error=describe_error(error))
        status, message = 503, "The console cannot reach its data. Try again in a moment; its log has the cause."
    is_answer = request.method == "POST" and request.url.path.startswith("/reviews/")
    return render(
        request,
        "error.html",
        status,
        title=_TITLES.get(status) or HTTPStatus(status).phrase,
        message=message,
        code=status,
        unsaved=getattr(request.state, "form", {}) if is_answer else None,
        is_unknown=status == 503 and getattr(request.state, "may_have_saved", False),
    )
