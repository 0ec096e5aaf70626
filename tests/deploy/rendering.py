"""The deployments, as their own tools render them."""

import json
import re
import shutil
from pathlib import Path

import yaml

from tests.support.tools import manifest_tool, output_of

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
GUIDE = (ROOT / "docs/operations/deploy.md").read_text()
CONSUMERS = {"persister", "gate", "hydrator", "tracer", "notifier"}
SERVICES = CONSUMERS | {"gateway", "console", "worker"}


def compose(variables, folder):
    """The services of every profile. From a copy, so that the developer's own .env files are not read."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / "infra").symlink_to(INFRA)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    command = [manifest_tool("docker-compose"), "--profile", "*", "config", "--format", "json"]
    return json.loads(output_of(*command, cwd=folder, env={"HOME": str(folder)}))["services"]


def documented_overlay(folder):
    """The overlay that the guide tells users to write."""
    overlay = shutil.copytree(INFRA / "kubernetes", folder / "kubernetes") / "production"
    overlay.mkdir(exist_ok=True)
    (text,) = re.findall(r"^```yaml\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    (overlay / "kustomization.yaml").write_text(text)
    return overlay


def kustomize(directory):
    return list(yaml.load_all(output_of(manifest_tool("kustomize"), "build", directory), yaml.CSafeLoader))


def of_kind(manifests, kind):
    return {each["metadata"]["name"]: each for each in manifests if each["kind"] == kind}


def pods(manifests):
    """Every pod template, by the name of its workload."""
    found = {}
    for kind in ("Deployment", "StatefulSet", "Job", "CronJob"):
        for name, workload in of_kind(manifests, kind).items():
            found[name] = workload["spec"].get("jobTemplate", workload)["spec"]["template"]
    return found


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def triggers(manifests):
    """Each KEDA trigger, with the name of the Deployment that it scales."""
    return [
        (scaled["spec"]["scaleTargetRef"]["name"], trigger["metadata"])
        for scaled in of_kind(manifests, "ScaledObject").values()
        for trigger in scaled["spec"]["triggers"]
    ]
