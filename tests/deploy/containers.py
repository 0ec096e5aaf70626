"""A deployment's containers as processes. Each gets a loopback address of its own, so its ports stay as they are."""

import asyncio
import contextlib
import random
from dataclasses import dataclass
from pathlib import Path

import httpx2

from tests.deploy import rendering
from tests.support.waiting import until


@dataclass
class Container:
    arguments: list[str]
    environment: dict[str, str]
    files: dict[str, str]  # What is mounted, by path.
    health_command: list[str] | None = None
    probes: tuple[tuple[int, str], ...] = ()


def from_compose(services):
    return {
        name: Container(
            each["command"],
            each["environment"],
            {mount["target"]: Path(mount["source"]).read_text() for mount in each["volumes"]},
            health_command=each.get("healthcheck", {"test": []})["test"][1:],
        )
        for name, each in services.items()
        if each["image"] == "safepoint"
    }


def from_manifests(manifests, secret):
    maps = {name: each["data"] for name, each in rendering.of_kind(manifests, "ConfigMap").items()}
    containers = {}
    for name, pod in rendering.pods(manifests).items():
        if (spec := rendering.container(pod))["name"] != "safepoint":
            continue
        environment = {}
        for source in spec["envFrom"]:
            if not source.get("secretRef", {}).get("optional"):
                environment |= maps[source["configMapRef"]["name"]]
        for variable in spec["env"]:
            source = variable["valueFrom"]["secretKeyRef"]
            assert source["name"] == "safepoint"
            if source["key"] in secret or not source.get("optional"):
                environment[variable["name"]] = secret[source["key"]]
        volumes = {
            each["name"]: maps[each["configMap"]["name"]] for each in pod["spec"]["volumes"] if "configMap" in each
        }
        files = {
            f"{mount['mountPath']}/{file}": text
            for mount in spec["volumeMounts"]
            for file, text in volumes.get(mount["name"], {}).items()
        }
        ports = {each["name"]: each["containerPort"] for each in spec.get("ports", [])}
        probes = [probe["httpGet"] for field, probe in spec.items() if field.endswith("Probe")]
        containers[name] = Container(
            spec["args"], environment, files, probes=tuple((ports[each["port"]], each["path"]) for each in probes)
        )
    return containers


class Copy:
    """One container. `addresses` replaces those of its variables that it has, and adds none."""

    def __init__(self, name, container, image, addresses, folder):
        # Not the seeded generator: two test processes must not pick the same address.
        self.host = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        self.name, self._container, self._image = name, container, image
        self._log = folder / f"{name}-{self.host}.log"
        paths = {path: folder / f"{name}-{self.host}-{number}" for number, path in enumerate(container.files)}
        for path, text in container.files.items():
            paths[path].write_text(text)
        self._environment = image.environment | {
            variable: addresses.get(variable, str(paths.get(value, value)).replace("0.0.0.0", self.host))
            for variable, value in container.environment.items()
        }
        # Or it would find the developer's own stack.
        self._environment["SAFEPOINT_HOME"] = str(folder / "nowhere")
        self.process = None

    async def _spawn(self, command, **options):
        image = self._image
        return await asyncio.create_subprocess_exec(
            *command, env=self._environment, cwd=image.workdir, **image.account, **options
        )

    @contextlib.asynccontextmanager
    async def running(self):
        arguments = [each.replace("0.0.0.0", self.host) for each in self._container.arguments]
        with self._log.open("w") as log:
            self.process = await self._spawn([*self._image.entrypoint, *arguments], stdout=log, stderr=log)
        try:
            yield self
        finally:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()
            print(f"--- {self.name}\n{self._log.read_text()}")

    async def execute(self, *command):
        process = await self._spawn(command, stdout=asyncio.subprocess.PIPE)
        out, _ = await asyncio.wait_for(process.communicate(), 120)
        return process.returncode, out.decode().strip()

    async def get(self, port, path, **options):
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            return await http.get(f"http://{self.host}:{port}{path}", **options)

    async def passes_its_checks(self):
        if command := self._container.health_command:
            status, _ = await self.execute(*(each.replace("127.0.0.1", self.host) for each in command))
            return status == 0
        assert self._container.probes
        return all([(await self.get(*probe)).is_success for probe in self._container.probes])

    async def until_answering(self, path):
        async def answers():
            await asyncio.sleep(0.1)
            assert self.process.returncode is None, f"The {self.name} exited."
            with contextlib.suppress(httpx2.TransportError):
                return (await self.get(9464, path)).is_success

        await until(answers, timeout=200)

    async def exit_status(self):
        return await asyncio.wait_for(self.process.wait(), 120)
