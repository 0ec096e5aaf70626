import socket
from pathlib import Path

from safepoint.local.files import make_directory, write_private
from safepoint.local.ports import HOST
from safepoint.local.server import Server


class Redis(Server):
    """A Redis that saves nothing by itself. `SAVE` writes dump.rdb in `data_dir`, and every start loads that file."""

    # Set this to run a compatible server, such as Valkey, from the next start.
    program: Path | None = None

    @property
    def url(self) -> str:
        return f"redis://:{self._plan.redis_password}@{HOST}:{self.port}/0"

    def answers(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=2) as link, link.makefile("rb") as replies:
                link.sendall(f"AUTH {self._plan.redis_password}\r\nPING\r\n".encode())
                return replies.readline(100) == b"+OK\r\n" and replies.readline(100) == b"+PONG\r\n"
        except OSError:
            return False

    def _prepare(self) -> list[str | Path]:
        make_directory(self.data_dir, 0o700)
        access = f"bind {HOST}\nport {self.port}\nrequirepass {self._plan.redis_password}\n"
        write_private(self.directory / "redis.conf", f'{access}dir {self.data_dir.name}\nsave ""\nappendonly no\n')
        return [self.program or self._tools.servers() / "redis-server", "redis.conf"]
