"""A webhook's receiver on loopback, which checks each signature with the specification's own library."""

import asyncio
import base64
import contextlib
import socket

from standardwebhooks import Webhook

from safepoint.pipeline.notifier.handler import Notifier
from safepoint.pipeline.notifier.progress import Progress
from safepoint.pipeline.notifier.settings import NotifierSettings

HANGS = "hangs"


class Receiver:
    """It has its port from the start, and refuses connections until it listens."""

    def __init__(self):
        self.socket = socket.socket()
        self.socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/"
        self.secret = base64.b64encode(self.url.encode().ljust(32)).decode()
        self.answer = lambda post: 204
        self.tries, self.taken = [], []
        self.server = None

    def entry(self, *events, **more):
        return {"url": self.url, "secret": self.secret, "events": events} | more

    @property
    def replies(self):
        """Without repeats, as a receiver keeps them."""
        return list({post["data"]["id"]: post["data"].get("reply") for post in self.taken}.values())

    async def listen(self):
        self.server = await asyncio.start_server(self._serve, sock=self.socket)
        return self

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()[1:]
            headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
            post = Webhook(self.secret).verify(await reader.readexactly(int(headers["content-length"])), headers)
            assert post["data"]["id"] == headers["webhook-id"]
            self.tries.append(post)
            if (status := self.answer(post)) == HANGS:
                await reader.read()
                return
            if status == 204:
                self.taken.append(post)
            writer.write(b"HTTP/1.1 %d X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n" % status)

    def close(self):
        (self.server or self.socket).close()


@contextlib.asynccontextmanager
async def notifier_of(world, **settings):
    """A notifier that has been given all that is in the world's log."""
    await world.settle()
    backend = world.sp._connected().backend
    notifier = Notifier(backend, NotifierSettings.load(**settings).routes())
    try:
        for (topic, number), messages in world._servers.kafka.messages.items():
            if topic in notifier.topics:
                notifier.resume(number, Progress(0))
                await notifier.handle(messages)
        yield notifier
    finally:
        await notifier.close()


def is_done(notifier):
    return not any(each.behind for each in notifier.partitions.values())
