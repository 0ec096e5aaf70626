import asyncio
import re
import shlex
from pathlib import Path
from subprocess import PIPE

import pytest

import safepoint
from tests.conversations.desk import decide
from tests.support.pipeline import process, python
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "services/safepoint"
README, QUICKSTART = ROOT / "README.md", ROOT / "docs/quickstart.md"
GENERATED = {ROOT / f"docs/reference/{name}.md" for name in ("cli", "errors", "metrics", "python", "settings")}
GUIDES = sorted(set(ROOT.glob("docs/**/*.md")) - GENERATED)
SLOW_PAGES = {"local-stack.md", "testing.md"}  # They start servers, or pytest, of their own.
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL, *sorted(ROOT.glob("[bes]*/README.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


async def run_block(settings, folder, code):
    named_test = re.match(r"# (test_\w+\.py)", code)
    script = folder / (named_test[1] if named_test else "example.py")
    script.write_text(code)
    output = await python(settings, *(["-m", "pytest", "-q"] if named_test else []), script, cwd=folder)
    assert output.status == 0, output.out + output.err
    return output.out


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in SLOW_PAGES else [])
        for page in GUIDES
        if page != QUICKSTART and python_blocks(page)
    ],
)
async def test_the_code_in_the_docs_runs(settings, pipeline, tmp_path, page):
    for code in python_blocks(page):
        await run_block(settings, tmp_path, code)


async def test_the_first_example_does_what_the_readme_says(settings, tmp_path):
    (code,) = python_blocks(README)
    replies = "Your refund: applied.\n" * 2
    assert await run_block(settings, tmp_path, code) == f"The bank pays 49.\n{replies}"
    assert await run_block(settings, tmp_path, code) == replies


async def test_the_quickstart_prints_what_it_shows(sp, settings, pipeline, tmp_path):
    (code,) = python_blocks(QUICKSTART)
    (tmp_path / "chat.py").write_text(code)
    commands = re.findall(r"^\$ python (.*)\n([^$`]*)", QUICKSTART.read_text(), re.MULTILINE)
    assert len(commands) == 5
    for arguments, shown in commands:
        output = await python(settings, *shlex.split(arguments), cwd=tmp_path)
        assert (output.out, output.status) == (shown, 9 if "--crash" in arguments else 0), output.err
    await until(sp.reviews.list)
    await decide(sp)
    async with process(settings, "-m", "safepoint", "worker", "chat:sp", cwd=tmp_path, stdout=PIPE) as worker:
        await asyncio.wait_for(worker.stdout.readuntil(b"The bank pays 250.\n"), 60)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(MANUAL) - listed == {index}


def test_the_pages_that_the_code_cites_exist():
    cited = {path for file in PACKAGE.rglob("*.py") for path in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert cited
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_the_design_names_real_files_and_functions_and_every_package():
    design = (ROOT / "docs/design/architecture.md").read_text()
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", design))
    assert [path for path in paths if not (PACKAGE / path).exists()] == []
    assert {f"{file.parent.name}/" for file in PACKAGE.glob("*/__init__.py")} <= paths
    walk = re.findall(r"\| `([\w/]+\.py)` \| `(\w+)` \|", design)
    assert len(walk) >= 10
    assert [(path, name) for path, name in walk if f"def {name}(" not in (PACKAGE / path).read_text()] == []


def test_the_tests_that_the_guarantees_name_exist():
    defined = set(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/design/guarantees.md").read_text()))
    assert len(named) >= 8
    assert named <= defined


def test_every_error_is_importable_from_the_package():
    errors = {
        name for name, value in vars(safepoint.core.errors).items() if isinstance(value, type) and "Any" not in name
    }
    assert errors <= set(safepoint.__all__)
