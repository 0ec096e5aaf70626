"""A real Prometheus on loopback."""

import asyncio
import contextlib
import math
import subprocess

import httpx2
import psutil
import yaml

from tests.support.programs import debian_program
from tests.support.waiting import until


class Prometheus:
    def __init__(self, client):
        self._client = client

    async def query(self, expression):
        """Each series that has a number, as its labels and that number."""
        expression = expression.replace("$__rate_interval", "10m").replace("$__range", "10m")  # As Grafana does.
        answer = await self._client.get("/api/v1/query", params={"query": expression})
        if answer.status_code == 503:  # It is starting.
            return []
        assert answer.is_success, answer.text
        found = [(each["metric"], float(each["value"][1])) for each in answer.json()["data"]["result"]]
        return [(labels, number) for labels, number in found if not math.isnan(number)]

    async def shows(self, expression, seconds=120):
        async def has_data():
            while not await self.query(expression):
                await asyncio.sleep(0.25)  # `until` alone would keep a core busy with queries.
            return True

        try:
            await until(has_data, seconds)
        except AssertionError as error:
            error.add_note(f"The query: {expression}")
            raise


@contextlib.asynccontextmanager
async def running_prometheus(folder, ports, rules):
    """Scrapes each port on loopback twice a second."""
    (folder / "alerts.yml").write_text(rules)
    job = {"job_name": "safepoint", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]}
    pace = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    configuration = {"global": pace, "rule_files": ["alerts.yml"], "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
    program = debian_program("prometheus", "prometheus")
    server = await asyncio.create_subprocess_exec(program, *flags, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        own = psutil.Process(server.pid)
        listening = await until(lambda: [each for each in own.net_connections() if each.status == "LISTEN"], 60)
        address = f"http://127.0.0.1:{listening[0].laddr.port}"
        async with httpx2.AsyncClient(base_url=address, timeout=60, trust_env=False) as client:
            yield Prometheus(client)
    finally:
        with contextlib.suppress(ProcessLookupError):
            server.kill()
        await server.wait()
