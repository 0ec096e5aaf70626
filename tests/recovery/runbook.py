"""Runs the commands of docs/operations/recovery.md, as they are written there."""

import asyncio
import json
import re
import shlex
import string
from pathlib import Path

from typer.testing import CliRunner

from safepoint import SafepointError
from safepoint.cli.main import app

_PAGE = (Path(__file__).parents[2] / "docs/operations/recovery.md").read_text()


class Operator:
    """The command line, in a thread of this process, which saves starting Python for each command."""

    def __init__(self, settings, **variables):
        self._environment = settings.as_environment()
        self._variables = variables

    async def run(self, line, answer=""):
        words = [string.Template(word).substitute(self._variables) for word in shlex.split(line, comments=True)]
        start = words.index("safepoint")
        environment = self._environment | dict(word.split("=", 1) for word in words[:start])
        result = await asyncio.to_thread(CliRunner().invoke, app, words[start + 1 :], answer, environment)
        if isinstance(result.exception, SafepointError) or result.exit_code not in (0, 1):
            raise result.exception
        if result.exception and not isinstance(result.exception, SystemExit):
            raise result.exception
        return result

    async def json(self, line):
        return json.loads((await self.run(f"{line} --json")).stdout)

    async def follow(self, heading):
        """Each command of that section, answering yes. Returns what each printed."""
        block = re.search(r"```sh\n(.*?)```", _PAGE.partition(f"\n## {heading}\n")[2], re.DOTALL)[1]
        results = [await self.run(line, "y\n") for line in block.splitlines()]
        assert [each.output for each in results if each.exit_code] == []
        return [each.output for each in results]
