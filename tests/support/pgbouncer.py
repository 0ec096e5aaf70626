"""PgBouncer in transaction mode, in front of a namespace's Postgres."""

import contextlib
import getpass
import os
import socket
import subprocess
from urllib.parse import urlsplit

from safepoint.local import free_ports, temporary_stack
from tests.support.programs import debian_program
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def behind_pgbouncer(settings, sessions):
    url, (port,) = urlsplit(settings.postgres_url), free_ports(1)
    with temporary_stack(start=False) as scratch:
        config = scratch.directory / "pgbouncer.ini"
        config.write_text(
            f"[databases]\nsafepoint = host=127.0.0.1 port={url.port} user={url.username} password={url.password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {sessions}\n"
        )
        user = "nobody" if os.geteuid() == 0 else getpass.getuser()  # It will not run as root.
        command = [debian_program("pgbouncer", "pgbouncer"), "--quiet", "--user", user, config]
        with subprocess.Popen(command) as bouncer:
            try:
                await until(lambda: _listening(port))
                yield settings.model_copy(update={"postgres_url": f"postgresql://any@127.0.0.1:{port}/safepoint"})
            finally:
                bouncer.kill()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
