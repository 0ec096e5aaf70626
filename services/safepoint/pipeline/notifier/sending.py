"""Sends one post, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import ssl

import httpx2

from safepoint import metrics
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Clock
from safepoint.pipeline.notifier.settings import Endpoint
from safepoint.settings import address_of

TIMEOUT_SECONDS = 10
_ANSWER_BYTES_MAX = 64 * 1024
# The receiver objects to this one post. Any other failure may pass, so it is tried again.
_REFUSALS = (400, 409, 410, 413, 422)


class EndpointDown(Unavailable):
    """The endpoint did not take a post, and may yet."""


class Sender:
    """Has a client of its own, so that endpoints share neither connections nor cookies."""

    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext, now: Clock) -> None:
        self._endpoint, self._now = endpoint, now
        # Its timeouts are for each read; ours is for the whole post.
        self._client = httpx2.AsyncClient(timeout=None, verify=tls)

    async def send(self, post_id: str, body: bytes) -> int | None:
        """Return None if the receiver took the post, or the status with which it refused. Raises `EndpointDown`."""
        timestamp = str(self._now() // 1_000_000)
        signature = hmac.digest(self._endpoint.signing_key, f"{post_id}.{timestamp}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": post_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._client.stream("POST", self._endpoint.url, content=body, headers=headers) as response,
            ):
                async for _ in response.aiter_raw():  # An answer that is read to its end leaves the connection open.
                    if response.num_bytes_downloaded > _ANSWER_BYTES_MAX:
                        break
        except (httpx2.HTTPError, TimeoutError) as error:
            raise self._down(type(error).__name__) from None
        if not response.is_success and response.status_code not in _REFUSALS:
            raise self._down(f"status {response.status_code}")
        metrics.HANDOFF_POSTS.labels("delivered" if response.is_success else "refused").inc()
        return None if response.is_success else response.status_code

    def _down(self, why: str) -> EndpointDown:
        metrics.HANDOFF_POSTS.labels("failed").inc()
        address, setting = address_of(self._endpoint.url), self._endpoint.setting
        return EndpointDown(f"The webhook at {address} did not take a post ({why}). Check {setting}.")

    async def close(self) -> None:
        await self._client.aclose()
