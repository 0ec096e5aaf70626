"""Signs people in, by token or OpenID Connect, and out."""

from collections.abc import Mapping
from typing import Any

from authlib.integrations.starlette_client import OAuth
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from safepoint.apps.console.identity import Viewer, read_token
from safepoint.apps.console.rendering import render
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.apps.console.visit import checked_form, redirect, site_of
from safepoint.common.error_text import describe_error
from safepoint.core.errors import InvalidArgument
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.logs import log

_TIMEOUT_SECONDS = 10


async def with_token(request: Request) -> Response:
    try:
        fields = await checked_form(request) if request.method == "POST" else request.query_params
    except HTTPException as error:
        return _sign_in_page(request, error.status_code, "This page was out of date. Sign in again.")
    if "token" not in fields:
        return _sign_in_page(request)
    site = site_of(request)
    if (viewer := read_token(site.secret, fields["token"].strip())) is None:
        return _sign_in_page(request, 401, "This token has expired, or is not for this console. Ask for a new one.")
    access, token = site.sessions.access, viewer.credential
    # With no secret set, the only token is this process's own link, which has no record.
    if await access.is_revoked(token) or (site.settings.secret and not await access.allows(token)):
        return _sign_in_page(request, 401, "This token has been revoked, or its record is gone. Ask for a new one.")
    return await _open_session(request, viewer, by_token=True)


def _sign_in_page(request: Request, status: int = 200, problem: str | None = None) -> Response:
    settings = site_of(request).settings
    ways = {"has_provider": bool(settings.oidc_issuer), "has_tokens": settings.secret is not None}
    return render(request, "sign_in.html", status, problem=problem, **ways)


async def _open_session(request: Request, viewer: Viewer, *, by_token: bool) -> Response:
    session, before = request.session, dict(request.session)
    wanted, last = before.get("return_to", "/"), before.get("viewer", {})
    await site_of(request).sessions.open(session, viewer, by_token=by_token)
    if (last.get("tenant"), last.get("name")) == (viewer.tenant, viewer.name) and "csrf" in before:
        session["csrf"] = before["csrf"]  # The forms in this person's other tabs go on working.
    return redirect(wanted)


async def sign_out(request: Request) -> Response:
    """End the session. One that cannot be checked is ended too, so that an outage keeps nobody signed in."""
    if request.method != "POST" or (request.state.viewer is None and not request.state.unchecked):
        return redirect("/sign-in")
    await checked_form(request)
    request.state.viewer = None
    if await site_of(request).sessions.end(request.session):
        return redirect("/sign-in")
    problem = (
        "You are signed out of this browser. The console cannot reach its log just now, and goes on trying to end the "
        "session everywhere. If someone may have copied your session, ask whoever runs the console to revoke it."
    )
    return _sign_in_page(request, 503, problem)


class Provider:
    """OpenID Connect's code flow with PKCE. Authlib checks the state, the nonce and the ID token."""

    def __init__(self, settings: ConsoleSettings, tenant: str, callback: str) -> None:
        self._settings, self._tenant, self._callback = settings, tenant, callback
        secret = settings.oidc_client_secret
        self._client: Any = OAuth().register(
            "provider",
            client_id=settings.oidc_client_id,
            client_secret=secret.get_secret_value() if secret else None,
            server_metadata_url=f"{str(settings.oidc_issuer).rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"scope": settings.oidc_scopes, "code_challenge_method": "S256", "timeout": _TIMEOUT_SECONDS},
        )

    async def start(self, request: Request) -> Response:
        # Authlib keeps each attempt in the cookie, and nginx refuses a response whose headers pass 4 KB. So only the
        # last one stays, for another tab.
        for key in [key for key in request.session if key.startswith("_state_")][:-1]:
            del request.session[key]
        try:
            response: Response = await self._client.authorize_redirect(request, self._callback)
        except Exception as error:  # Authlib passes on whatever its HTTP client and its parsers raise.
            return _failed(request, 502, "The sign-in provider did not answer. Try again in a moment.", error)
        return response

    async def finish(self, request: Request) -> Response:
        try:
            claims = (await self._client.authorize_access_token(request))["userinfo"]
        except Exception as error:
            return _failed(request, 401, "The provider did not confirm your sign-in. Try again.", error)
        try:
            viewer = _viewer(claims, self._settings, self._tenant)
        except InvalidArgument as error:
            return _sign_in_page(request, 403, f"{error} Ask whoever runs your sign-in provider.")
        return await _open_session(request, viewer, by_token=False)


def _failed(request: Request, status: int, problem: str, error: Exception) -> Response:
    log.warning("sign_in_failed", error=describe_error(error))
    return _sign_in_page(request, status, problem)


def _viewer(claims: Mapping[str, Any], settings: ConsoleSettings, default_tenant: str) -> Viewer:
    granted = claims.get(settings.oidc_role_claim)
    roles = [role for role in Role if role in (granted if isinstance(granted, list) else [granted])]
    if not roles:
        raise InvalidArgument(f"Your account has no console role in its claim {settings.oidc_role_claim!r}.")
    if settings.oidc_name_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise InvalidArgument("Your email address is not verified.")
    tenant = _text(claims, settings.oidc_tenant_claim) if settings.oidc_tenant_claim else default_tenant
    return Viewer.lasting(settings.session_hours, _text(claims, settings.oidc_name_claim), roles[-1], tenant)


def _text(claims: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := claims.get(name), str) or not value:
        raise InvalidArgument(f"Your account has no text in its claim {name!r}.")
    return value
