"""Notes which routes have posts in each batch, and leaves the posting to each route's `Delivery`."""

import functools
from collections.abc import Collection, Mapping, Sequence

import httpx2

from safepoint.common.error_text import describe_error
from safepoint.common.tasks import Background
from safepoint.core.ports import Backend, Message, Topic
from safepoint.pipeline.notifier.delivery import Delivery
from safepoint.pipeline.notifier.posts import Post, read_post
from safepoint.pipeline.notifier.progress import Progress
from safepoint.pipeline.notifier.sending import EndpointDown, Sender
from safepoint.pipeline.notifier.settings import Endpoint, Route
from safepoint.pipeline.runtime.handler import Handler


class Notifier(Handler):
    """`handle` returns before its posts are delivered, so the offsets to commit are those in `partitions`."""

    name = "notifier"
    topics = (Topic.HANDOFFS,)

    def __init__(self, backend: Backend, endpoints: Mapping[Route, Endpoint]) -> None:
        super().__init__(backend)
        self.routes = frozenset(endpoints)
        self.partitions: dict[int, Progress] = {}
        tls = httpx2.create_ssl_context()
        self._senders = {route: Sender(endpoint, tls, backend.now) for route, endpoint in endpoints.items()}
        self._deliveries: dict[Route, Delivery] = {}
        self._background = Background()

    def resume(self, partition: int, progress: Progress) -> None:
        self.partitions[partition] = progress
        for route in progress.behind:
            self._wake(route)

    def keep_only(self, partitions: Collection[int]) -> None:
        """Stop posting from every other partition."""
        for number in self.partitions.keys() - set(partitions):
            del self.partitions[number]

    async def handle(self, messages: Sequence[Message]) -> None:
        progress = self.partitions.copy()  # A partition that is not here has gone to another copy.
        unread = [
            each for each in messages if each.partition in progress and each.offset >= progress[each.partition].read
        ]
        for message, post in await self.parse(unread, functools.partial(read_post, self.backend.keys)):
            if route := self._route_of(post):
                progress[message.partition].behind.setdefault(route, message.offset)
                self._wake(route)
        for message in unread:
            progress[message.partition].read = message.offset + 1

    @property
    def problem(self) -> str | None:
        """Why the notifier cannot work. A dead endpoint counts only if no route is spared."""
        failures = [each.failure for each in self._deliveries.values() if each.failure]
        if len(failures) < len(self.routes):
            failures = [each for each in failures if not isinstance(each, EndpointDown)]
        return describe_error(failures[0]) if failures else None

    def _route_of(self, post: Post) -> Route | None:
        own = Route(post.run.tenant, post.event)
        return next((route for route in (own, own.shared) if route in self.routes), None)

    def _wake(self, route: Route) -> None:
        if route not in self._deliveries:
            self._deliveries[route] = Delivery(self, route, self._senders[route], self.partitions, self._route_of)
            self._background.start(self._deliveries[route].run())
        self._deliveries[route].wake()

    async def close(self) -> None:
        await self._background.close()
        for sender in self._senders.values():
            await sender.close()
