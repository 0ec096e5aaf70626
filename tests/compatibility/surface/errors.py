"""Every error code, in Python and over HTTP."""

import re

from safepoint import SafepointError
from safepoint.gateway.problems import problem_response
from tests.compatibility.surface.listing import ROOT, code, prose, table
from tests.compatibility.surface.python import attributes_of, exported

_INTRODUCTION = """# Errors

Each can be imported from `safepoint`. Its `code` never changes, and is the same in Python, on the command line and over
HTTP. Its message names the cause and the next step, holds no customer content, and may be reworded. The text of
`EffectRejected` is your own. Over HTTP, the attributes are in `details`."""
_ONLY_HTTP = """## Only over HTTP

The [HTTP API](http-api.md#errors) says what to do about these. An unknown path or method gets `not_found` or
`method_not_allowed`, and a failure of the gateway itself gets `internal`."""


def add_to(listing):
    rows = []
    for name, error in exported("safepoint").items():
        if isinstance(error, type) and issubclass(error, SafepointError):
            status = problem_response(error.__new__(error)).status_code
            listing.fact("error", error.code, "is", name, "with status", status)
            bases = [each.__name__ for each in error.__bases__ if each not in (SafepointError, Exception)]
            names = (", ".join(map(code, each)) for each in (bases, attributes_of(error)))
            rows.append((code(name), code(error.code), str(status), *names, prose(error.__doc__)))
    gateway = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("services/safepoint/gateway/**/*.py"))
    refusals = sorted(set(re.findall(r'Refused\(\s*(\d+),\s*"(\w+)"', gateway)))
    for status, name in refusals:
        listing.fact("error", name, "has status", status)
    in_python = table(["Error", "Code", "HTTP", "Is also a", "Attributes", "Meaning"], rows)
    over_http = table(["Code", "HTTP"], [(code(name), status) for status, name in refusals])
    listing.page("errors.md", [_INTRODUCTION, in_python, _ONLY_HTTP, over_http])
