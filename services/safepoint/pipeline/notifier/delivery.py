"""Delivers one route's posts, at that route's own pace.

What waits stays in Kafka: a delivery reads its posts from there, a page at a time. So a dead endpoint costs the same
memory whatever its backlog, and holds up no other.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from safepoint.common.tasks import finish_all
from safepoint.core.errors import BadRecord, LogGap
from safepoint.core.ports import Topic
from safepoint.pipeline.notifier.posts import Post, read_post
from safepoint.pipeline.notifier.progress import Progress
from safepoint.pipeline.notifier.sending import Sender
from safepoint.pipeline.notifier.settings import Route
from safepoint.pipeline.runtime.backoff import back_off
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.runtime.logs import log

_POSTS_AT_ONCE = 20
# A page is bounded in compressed bytes, and is kept for as long as an endpoint is down.
_KEPT_BYTES_MAX = 512 * 1024
_EMPTY_PAGE_SECONDS = 0.05


class Delivery:
    def __init__(
        self,
        handler: Handler,
        route: Route,
        sender: Sender,
        partitions: Mapping[int, Progress],
        route_of: Callable[[Post], Route | None],
    ) -> None:
        """`partitions` are those that the notifier has at any moment. This moves its own route's offset in each."""
        self.failure: Exception | None = None  # Of its last try.
        self._handler, self._backend = handler, handler.backend
        self._route, self._sender, self._partitions, self._route_of = route, sender, partitions, route_of
        self._woken = asyncio.Event()
        self._failures = 0

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Deliver until cancelled."""
        while True:
            self._woken.clear()
            behind = [number for number, progress in self._partitions.items() if self._route in progress.behind]
            for number in behind:
                try:
                    await self._deliver_page(number)
                except Exception as error:
                    await self._back_off(error)
            if not behind:
                self.failure, self._failures = None, 0
                await self._woken.wait()

    async def _deliver_page(self, number: int) -> None:
        if (progress := self._partitions.get(number)) is None or self._route not in progress.behind:
            return
        posts, end = await self._read(number, progress)
        while posts and self._partitions.get(number) is progress:
            progress.behind[self._route] = next(iter(posts))
            try:
                await self._deliver_some(posts)
                self.failure, self._failures = None, 0
            except Exception as error:
                await self._back_off(error)
        if end < progress.read:
            progress.behind[self._route] = end
        else:
            del progress.behind[self._route]

    async def _read(self, number: int, progress: Progress) -> tuple[dict[int, Post], int]:
        """Return the route's next posts by their offsets, and the offset up to which it has no others."""
        start = progress.behind[self._route]
        try:
            page = await self._backend.log.read(Topic.HANDOFFS, number, start)
        except LogGap:
            first, _ = await self._backend.log.bounds(Topic.HANDOFFS, number)
            if first <= start:
                raise
            log.error("posts expired in Kafka before they were delivered", partition=number, first=start, end=first)
            return {}, first
        posts: dict[int, Post] = {}
        size, end = 0, min(page.next, progress.read)
        for message in (each for each in page.messages if each.offset < end):
            if size > _KEPT_BYTES_MAX:
                return posts, message.offset
            with contextlib.suppress(BadRecord):  # The handler has sent it to dead letters.
                if self._route_of(post := read_post(self._backend.keys, message)) == self._route:
                    posts[message.offset] = post
                    size += len(message.value or b"")
        if end == start:  # A new leader does not yet know all that is acknowledged.
            await asyncio.sleep(_EMPTY_PAGE_SECONDS)
        return posts, end

    async def _deliver_some(self, posts: dict[int, Post]) -> None:
        """Deliver the first post of several runs or conversations at once, and remove each one that is done."""
        firsts: dict[bytes | None, Post] = {}
        for post in posts.values():
            firsts.setdefault(post.message.key, post)
            if len(firsts) == _POSTS_AT_ONCE:
                break
        # At each try, as a post waits for as long as its endpoint is down.
        _, heads = await self._backend.store.heads([post.run.key for post in firsts.values()])

        async def deliver(post: Post) -> None:
            if not post.was_erased(heads.get(post.run.key)):
                await self._send(post)
            del posts[post.message.offset]

        await finish_all(*map(deliver, firsts.values()))

    async def _send(self, post: Post) -> None:
        try:
            body = await post.body(self._backend.store)
        except BadRecord as error:
            return await self._handler.dead_letter([(post.message, str(error))])
        if status := await self._sender.send(post.id, body):
            await self._handler.dead_letter([(post.message, f"webhook_refused: the receiver answered {status}")])
        return None

    async def _back_off(self, error: Exception) -> None:
        self.failure, self._failures = error, self._failures + 1
        await back_off(self._handler.name, error, self._failures - 1)
