"""Signs people in and out. A session is a signed cookie, so any copy of the console can serve any request."""

from starlette.requests import Request
from starlette.responses import Response

from safepoint.apps.console.identity import Viewer, read_token
from safepoint.apps.console.rendering import render
from safepoint.apps.console.visit import Visit, checked_form, redirect, signed_in, site_of


async def with_token(request: Request) -> Response:
    fields = await checked_form(request) if request.method == "POST" else request.query_params
    if "token" not in fields:
        return sign_in_page(request)
    if viewer := read_token(site_of(request).secret, fields["token"].strip()):
        return open_session(request, viewer)
    return sign_in_page(request, 401, "This token has expired, or is not for this console. Ask for a new one.")


def sign_in_page(request: Request, status: int = 200, problem: str | None = None) -> Response:
    settings = site_of(request).settings
    ways = {"has_provider": bool(settings.oidc_issuer), "has_tokens": settings.secret is not None}
    return render(request, "sign_in.html", status, problem=problem, **ways)


def open_session(request: Request, viewer: Viewer) -> Response:
    wanted = request.session.get("return_to", "/")
    request.session.clear()
    request.session["viewer"] = viewer.model_dump(mode="json")
    return redirect(wanted)


@signed_in
async def sign_out(visit: Visit) -> Response:
    visit.request.session.clear()
    return redirect("/sign-in")
