import re
from pathlib import Path

import pytest

import safepoint
from tests.support.pipeline import cli, python
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[be]*/README.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


async def run_block(settings, folder, code):
    named_test = re.match(r"# (test_\w+\.py)", code)
    script = folder / (named_test[1] if named_test else "example.py")
    script.write_text(code)
    output = await python(settings, *(["-m", "pytest", "-q"] if named_test else []), script, cwd=folder)
    assert output.status == 0, output.out + output.err
    return output.out


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if python_blocks(page)], ids=lambda page: page.name)
async def test_the_code_in_the_docs_runs(settings, pipeline, tmp_path, page):
    for code in python_blocks(page):
        await run_block(settings, tmp_path, code)


async def test_the_first_example_does_what_the_readme_says(sp, settings, pipeline, tmp_path):
    (code,) = python_blocks(ROOT / "README.md")
    first = await run_block(settings, tmp_path, code)
    assert first.startswith("Please confirm your date of birth.\nThe bank takes the order.\norder-17 ")
    await until(sp.reviews.list)
    assert await run_block(settings, tmp_path, code) == "order-17 queued_for_review ['low_confidence'] resumed\n"
    assert "effect_completed" in (await cli(settings, "runs", "history", "case-8812")).out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_tests_that_the_guarantees_name_exist():
    defined = set(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    assert len(named) >= 8
    assert named <= defined


def test_every_error_is_importable_from_the_package():
    errors = {
        name for name, value in vars(safepoint.core.errors).items() if isinstance(value, type) and "Any" not in name
    }
    assert errors <= set(safepoint.__all__)
