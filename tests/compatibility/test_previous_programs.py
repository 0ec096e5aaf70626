"""The programs and commands in the previous release's README, docs and examples run on today's code."""

import re
import shlex

import pytest
import typer

from safepoint import Policy
from safepoint.cli.main import app
from safepoint.common.policy_file import load_policy
from tests.support.pipeline import python

PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            *("contact-centres", "context", "erasure", "handoffs", "langgraph", "local-stack", "policy"),
            *("reviews", "runs", "testing", "time-travel", "traces", "workers"),
        )
    ),
]
LAST_LINES = {
    "card_replacement.py": "Orders at the bank: 1",
    "motor_claim.py": "Payments made: 1",
    "procurement.py": "The supplier's count of orders: 12",
    "support_graph.py": "Refunds made: 1",
    "tool_loop.py": "Refunds made: 1",
}
# The changelog's upgrade steps, as edits of the programs that need them.
UPGRADE_STEPS = {
    ", text, word\n": ", text\n",
    'word(event, "type")': 'delivery.keywords.read(event, "type", known=("call.ringing",))',
}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_of(tree):
    return [tree / "README.md", *tree.glob("docs/*.md")]


def test_no_page_with_a_program_is_left_out(previous_tree):
    pages = {page.relative_to(previous_tree).as_posix() for page in pages_of(previous_tree) if blocks(page, "python")}
    assert pages == {*PAGES, "docs/quickstart.md"}


def test_the_documented_commands_and_flags_exist(previous_tree):
    scripts = "".join(block for page in pages_of(previous_tree) for block in blocks(page, "sh|console"))
    lines = re.findall(r"(?<!-n )(?<!generic )(?<!/)\bsafepoint ([^)\n]*)", scripts)
    assert len(lines) > 50
    for line in lines:
        command, words = typer.main.get_command(app), [each.strip("[]") for each in shlex.split(line, comments=True)]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line


def test_the_documented_policies_load(previous_tree, tmp_path):
    policies = [block for page in pages_of(previous_tree) for block in blocks(page, "toml")]
    assert len(policies) == 2
    for text in policies:
        (path := tmp_path / "safepoint.toml").write_text(text)
        assert load_policy(path) != Policy()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
async def test_the_programs_of_a_page_run(previous_tree, settings, pipeline, tmp_path, page):
    for code in blocks(previous_tree / page, "python"):
        for before, after in UPGRADE_STEPS.items():
            code = code.replace(before, after)
        named_test = re.match(r"# (test_\w+\.py)", code)
        script = tmp_path / (named_test[1] if named_test else "example.py")
        script.write_text(code)
        output = await python(settings, *(["-m", "pytest", "-q"] if named_test else []), script, cwd=tmp_path)
        assert output.status == 0, output.out + output.err


@pytest.mark.slow
async def test_the_quickstart_prints_what_it_showed(previous_tree, settings, tmp_path):
    page = previous_tree / "docs/quickstart.md"
    (code,) = blocks(page, "python")
    (tmp_path / "loop.py").write_text(code)
    crashing, resuming = re.findall(r"^\$ python (.*)\n([^$`]*)", page.read_text(), re.MULTILINE)
    for (arguments, shown), status in (crashing, 9), (resuming, 0):
        output = await python(settings, *arguments.split(), cwd=tmp_path)
        assert (output.out, output.status) == (shown, status), output.err


@pytest.mark.slow
@pytest.mark.parametrize("example", LAST_LINES)
async def test_an_example_runs(previous_tree, settings, pipeline, example):
    output = await python(settings, previous_tree / "examples" / example)
    assert output.status == 0, output.err
    assert LAST_LINES[example] in output.out.splitlines()[-2:], output.out
