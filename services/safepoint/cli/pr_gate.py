import contextlib
import os
from typing import Annotated

import typer

from safepoint.cli.output import JsonFlag, report
from safepoint.core.errors import InvalidArgument, SafepointError

_EXIT_STATUS = {"passed": 0, "blocked": 1, "unknown": 2}


def pr_gate(
    repo: Annotated[str, typer.Option(metavar="OWNER/NAME", help="The repository.")],
    pr: Annotated[int, typer.Option(min=1, metavar="N", help="The pull request's number.")],
    label: Annotated[str, typer.Option(help="Only pull requests with this label are gated.")] = "ai-generated",
    heading: Annotated[str, typer.Option(help="The heading of the section that states the intent.")] = "## Intent:",
    bot: Annotated[list[str] | None, typer.Option(metavar="LOGIN", help="A machine account. Repeat for more.")] = None,
    strict: Annotated[
        bool, typer.Option(help="Whoever wrote or committed one of its commits is an author too.")
    ] = True,
    status: Annotated[str | None, typer.Option(metavar="NAME", help="Also post the result as a commit status.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a pull request written by an AI has a stated intent and a person's approval.

    Reads GITHUB_TOKEN and GITHUB_API_URL. Exit status: 0 passes, 1 is blocked, 2 could not tell.
    """
    # Imported here, so that other commands start without the HTTP client.
    from safepoint.tools.pr_gate.github import GitHub, connect
    from safepoint.tools.pr_gate.intent import Heading
    from safepoint.tools.pr_gate.rule import Judge, Rule

    head = None
    try:
        if not label.strip():
            raise InvalidArgument("--label is empty, so every pull request would pass. Name the label.")
        rule = Rule(label.strip(), Heading(heading), frozenset(login.lower() for login in bot or ()), strict)
        api_url = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        with connect(api_url, os.environ.get("GITHUB_TOKEN", "").strip()) as client:
            github = GitHub(client, repo, pr)
            pull = github.pull_request()
            head = pull.head.sha
            try:
                judgement = Judge(github, pull, rule).judge()
            except Exception as error:
                if status:  # Or an earlier success would stand.
                    with contextlib.suppress(SafepointError):
                        github.set_status(head, status, "error", _describe(error))
                raise
            result, reasons = "passed" if judgement.passed else "blocked", judgement.reasons
            if status:
                github.set_status(head, status, "success" if judgement.passed else "failure", " ".join(reasons))
    except Exception as error:  # Even a bug must not end with status 1, which means blocked.
        result, reasons = "unknown", [_describe(error)]
    word = "Could not tell" if result == "unknown" else result.capitalize()
    report({"result": result, "reasons": reasons, "head": head}, " ".join([f"{word}.", *reasons]), as_json)
    raise typer.Exit(_EXIT_STATUS[result])


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, SafepointError) else f"The gate failed: {error!r}."
