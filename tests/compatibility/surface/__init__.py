"""The public surface as the code has it now."""

from tests.compatibility.surface import commands, errors, metrics, python, settings, wire
from tests.compatibility.surface.listing import ROOT, Listing

REFERENCE = ROOT / "docs/reference"
RELEASED = ROOT / "tests/compatibility/released.txt"


def surface():
    listing = Listing()
    for part in (python, commands, settings, errors, metrics, wire):
        part.add_to(listing)
    return listing


def released():
    return set(RELEASED.read_text(encoding="utf-8").splitlines())
