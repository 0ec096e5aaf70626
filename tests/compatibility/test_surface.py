import inspect
import re
import sys

import pytest

import safepoint
from safepoint.settings import Settings
from tests.compatibility.surface import REFERENCE, released, surface
from tests.compatibility.surface.python import MODULES, exported


@pytest.fixture(scope="module")
def listing():
    return surface()


def test_nothing_that_was_released_is_removed_or_changed(listing):
    broken = sorted(released() - listing.facts)
    assert not broken, "Users rely on these. See tests/compatibility/README.md.\n" + "\n".join(broken)


def test_all_that_is_public_is_listed(listing):
    new = sorted(listing.facts - released())
    assert not new, "If these are meant to be kept for ever, run `make schemas`.\n" + "\n".join(new)


def test_the_reference_is_what_the_code_gives(listing):
    for name, text in listing.pages.items():
        assert (REFERENCE / name).read_text(encoding="utf-8") == text, "Run `make schemas`."


def test_the_links_of_the_reference_lead_somewhere(listing):
    paths = re.findall(r"\]\(([\w./-]+\.md)", "".join(listing.pages.values()))
    assert paths
    assert [path for path in paths if not (REFERENCE / path).exists()] == []


def test_no_public_signature_names_a_private_class(listing):
    modules = [module for name, module in sys.modules.items() if name.startswith(("safepoint.core", "safepoint.sdk"))]
    classes = (each for module in modules for each in vars(module).values() if inspect.isclass(each))
    ours = {each.__name__ for each in classes if each.__module__.startswith("safepoint")}
    types = re.findall(r"^python \S+ (?:takes|gives|holds) (.*)", "\n".join(listing.facts), re.MULTILINE)
    named = set(re.findall(r"\w+", " ".join(types)))
    ours.remove("Agent")  # The adapters take their frameworks' classes of that name.
    assert named & ours <= {name for module in MODULES for name in exported(module)}


def test_a_break_is_seen(monkeypatch, listing):
    monkeypatch.setattr(safepoint, "__all__", [name for name in safepoint.__all__ if name != "Sleep"])
    monkeypatch.setitem(safepoint.Run.claim.__kwdefaults__, "wait", 3)
    monkeypatch.setattr(safepoint.RunBusy, "code", "busy")
    monkeypatch.setattr(Settings.model_fields["lease_seconds"], "default", 4)
    assert listing.facts - surface().facts >= {
        "python safepoint.Sleep",
        "python safepoint.Run.claim(wait) = 2",
        "error run_busy is RunBusy with status 409",
        "setting SAFEPOINT_LEASE_SECONDS = 3",
    }
