import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from safepoint.local.tools import Tools

WORKFLOWS = Path(__file__).parents[2] / ".github/workflows"


def workflow(name):
    return yaml.safe_load((WORKFLOWS / name).read_text())


def test_the_workflows_pass_actionlint():
    programs = Tools().extra("actionlint", "shellcheck")
    command = [programs / "actionlint", "-shellcheck", programs / "shellcheck", *WORKFLOWS.glob("*.yml")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_gate_runs_from_the_default_branch_on_events_that_githubs_default_policy_allows():
    gate, waker = workflow("pr-gate.yml"), workflow("pr-gate-events.yml")
    triggers = gate[True]  # YAML 1.1 reads `on` as true.
    assert triggers["workflow_run"]["workflows"] == [waker["name"]]
    assert triggers.keys() == {"workflow_run", "issue_comment", "schedule", "merge_group"}
    assert waker[True].keys() == {"pull_request", "pull_request_review", "pull_request_review_comment"}
    assert {"opened", "synchronize", "edited", "labeled", "unlabeled"} <= set(waker[True]["pull_request"]["types"])
    assert waker["permissions"] == {}


@pytest.mark.parametrize(
    ("broken", "status", "state"), [({}, 0, "failure"), ({"pulls/7/reviews": (500, {}, {})}, 1, "error")]
)
def test_the_workflows_command_posts_a_status_and_fails_only_if_it_could_not_tell(github, broken, status, state):
    github.broken = broken
    script = workflow("pr-gate.yml")["jobs"]["judge"]["steps"][-1]["run"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"GITHUB_REPOSITORY": "acme/shop", "NUMBER": "7", "PATH": path}
    done = subprocess.run(["bash", "-e", "-c", script], env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, [each["state"] for each in github.statuses]) == (status, [state]), done
