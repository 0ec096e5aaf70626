"""Opens, checks and ends sessions. A session is a signed cookie, which counts while the `access` topic says so."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from safepoint.apps.console.identity import Viewer
from safepoint.common.access_events import event_about, now
from safepoint.core.access.events import AccessEventKind, Credential
from safepoint.core.errors import Unavailable
from safepoint.pipeline.runtime.access_list import AccessList

# Each copy remembers a session until it expires, even if it was ended. These bound that memory.
_SESSIONS_MAX = 50_000
_SESSIONS_EACH_MAX = 1000


class Sessions:
    def __init__(self, access: AccessList) -> None:
        self.access = access

    async def open(self, cookie: dict[str, Any], viewer: Viewer, *, by_token: bool) -> None:
        """Record a new session and put it in the cookie. The session that the cookie had is ended."""
        token = viewer.credential
        session = dataclasses.replace(
            token, id=secrets.token_hex(16), kind="session", issued=now(), token=token.id if by_token else None
        )
        self._check_room(session)
        await self.access.record(event_about(session, AccessEventKind.SIGNED_IN, viewer.name))
        await self.end(cookie)
        cookie.update(viewer=viewer.model_dump(mode="json"), id=session.id)

    def _check_room(self, new: Credential) -> None:
        sessions = [each for each in self.access.ledger.recorded.values() if each.kind == "session"]
        alike = sum((each.tenant, each.name, each.token) == (new.tenant, new.name, new.token) for each in sessions)
        if alike >= _SESSIONS_EACH_MAX:
            raise HTTPException(429, f"You have signed in {alike:,} times in this way. Ask for a new token.")
        if len(sessions) >= _SESSIONS_MAX:
            raise HTTPException(429, f"The console has {len(sessions):,} sessions. Wait until some have expired.")

    async def viewer(self, cookie: Mapping[str, Any]) -> Viewer | None:
        """Return who is signed in. Raises `Unavailable` if this copy cannot tell whether the session was revoked."""
        if (viewer := Viewer.if_current(cookie.get("viewer"))) is None or "id" not in cookie:
            return None
        if not await self.access.allows(_session(viewer, cookie)) or await self.access.is_revoked(viewer.credential):
            return None
        return viewer

    async def end(self, cookie: dict[str, Any]) -> bool:
        """Empty the cookie and end its session. Returns False if the other copies have yet to be told."""
        viewer = Viewer.if_current(cookie.get("viewer"))
        session = _session(viewer, cookie) if viewer and "id" in cookie else None
        cookie.clear()
        if session is None or self.access.ledger.is_revoked(session):
            return True
        recorded = self.access.ledger.recorded.get(session.id, session)
        return await self.access.revoke(event_about(recorded, AccessEventKind.SIGNED_OUT, session.name))


def _session(viewer: Viewer, cookie: Mapping[str, Any]) -> Credential:
    return dataclasses.replace(viewer.credential, id=cookie["id"], kind="session")


class ViewerMiddleware:
    """Sets `request.state.viewer`. If that is None because the session cannot be checked, `unchecked` has the error."""

    def __init__(self, app: ASGIApp, sessions: Sessions) -> None:
        self._app, self._sessions = app, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        state.update(viewer=None, unchecked=None)
        if not scope["path"].startswith("/static/"):
            try:
                state["viewer"] = await self._sessions.viewer(scope["session"])
            except Unavailable as error:
                state["unchecked"] = error
        await self._app(scope, receive, send)
