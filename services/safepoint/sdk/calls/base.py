"""The base of each group of the client's calls."""

from collections.abc import Callable

from safepoint.core.names import RunRef, check_name
from safepoint.sdk.connection import Connection


class Calls:
    def __init__(self, connected: Callable[[], Connection], tenant: str) -> None:
        self._connected = connected
        self._default_tenant = tenant

    def _tenant(self, tenant: str | None) -> str:
        return self._default_tenant if tenant is None else check_name(tenant, "tenant")

    def _ref(self, run_id: str, tenant: str | None) -> RunRef:
        return RunRef(self._tenant(tenant), run_id)
