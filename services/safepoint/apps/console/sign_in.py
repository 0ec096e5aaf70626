"""Signs people in, by token or OpenID Connect. A session is a signed cookie, so any copy can serve any request."""

from collections.abc import Mapping
from typing import Any

from authlib.integrations.starlette_client import OAuth
from starlette.requests import Request
from starlette.responses import Response

from safepoint.apps.console.identity import Viewer, read_token
from safepoint.apps.console.rendering import render
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.apps.console.visit import Visit, checked_form, redirect, signed_in, site_of
from safepoint.common.error_text import describe_error
from safepoint.core.errors import InvalidArgument
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.logs import log

_TIMEOUT_SECONDS = 10


async def with_token(request: Request) -> Response:
    fields = await checked_form(request) if request.method == "POST" else request.query_params
    if "token" not in fields:
        return _sign_in_page(request)
    if viewer := read_token(site_of(request).secret, fields["token"].strip()):
        return _open_session(request, viewer)
    return _sign_in_page(request, 401, "This token has expired, or is not for this console. Ask for a new one.")


def _sign_in_page(request: Request, status: int = 200, problem: str | None = None) -> Response:
    settings = site_of(request).settings
    ways = {"has_provider": bool(settings.oidc_issuer), "has_tokens": settings.secret is not None}
    return render(request, "sign_in.html", status, problem=problem, **ways)


def _open_session(request: Request, viewer: Viewer) -> Response:
    wanted = request.session.get("return_to", "/")
    request.session.clear()
    request.session["viewer"] = viewer.model_dump(mode="json")
    return redirect(wanted)


@signed_in
async def sign_out(visit: Visit) -> Response:
    visit.request.session.clear()
    return redirect("/sign-in")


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
            return _open_session(request, _viewer(claims, self._settings, self._tenant))
        except InvalidArgument as error:
            return _sign_in_page(request, 403, f"{error} Ask whoever runs your sign-in provider.")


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
