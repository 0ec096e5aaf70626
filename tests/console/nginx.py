"""Real nginx on loopback, configured as docs/operations/security.md says, with a certificate of its own."""

import asyncio
import contextlib
import re
import ssl
from pathlib import Path

from tests.secure.certificates import Authority
from tests.support.pipeline import spawned
from tests.support.programs import debian_program
from tests.support.waiting import until

_PAGE = (Path(__file__).parents[2] / "docs/operations/security.md").read_text()


@contextlib.asynccontextmanager
async def tls_proxy(folder, port, upstream_port):
    """Yields a TLS context that trusts it."""
    program, authority = await asyncio.to_thread(debian_program, "nginx", "nginx-light"), Authority(folder, "authority")
    certificate, key = authority.issue("proxy")
    (server,) = re.findall(r"```nginx\n(.*?)```", _PAGE, re.DOTALL)
    for documented, own in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "127.0.0.1:8750": f"127.0.0.1:{upstream_port}",
        "/etc/ssl/safepoint.pem": str(certificate),
        "/etc/ssl/safepoint.key": str(key),
    }.items():
        assert documented in server
        server = server.replace(documented, own)
    spools = "".join(
        f"{each}_temp_path {folder}/{each};" for each in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    # One process, so that to kill it leaves no worker behind.
    settings = f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}"
    (folder / "nginx.conf").write_text(f"{settings} http {{ access_log {folder}/access.log; {spools} {server} }}")
    async with spawned(program, "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf", env={}) as child:
        await until(lambda: child.returncode is not None or (folder / "pid").exists())  # Written once it listens.
        assert child.returncode is None
        yield ssl.create_default_context(cafile=authority.file)
