"""Checks that Markdown has a section under a given heading, and that the section is not a placeholder."""

import html
import re
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

from safepoint.core.errors import InvalidArgument

# Indented text is not taken for code, nor a line above `---` for a heading: people rarely mean either.
_MARKDOWN = MarkdownIt().disable(["code", "lheading"])
_HIDDEN = re.compile(r"<!--.*?(-->|\Z)|<[^<>]*>", re.DOTALL)
_PLACEHOLDERS = {"todo", "tbd", "tba", "wip", "na", "none", "noresponse", "x", "xxx"}


class Heading:
    """A heading such as `## Intent:`. Case does not matter, and without `#` neither does the level."""

    def __init__(self, written: str) -> None:
        self.written = written.strip()
        title = self.written.lstrip("#")
        self._level = len(self.written) - len(title)
        if not title or self._level > 6:
            raise InvalidArgument("Write --heading as a Markdown heading, such as '## Intent:'.")
        self._title = re.compile(re.escape(title.strip()) + (r"\b" if title[-1].isalnum() else ""), re.IGNORECASE)

    def is_filled_in(self, markdown: str) -> bool:
        letters = ("".join(filter(str.isalpha, line)).casefold() for line in self._section_lines(markdown))
        return any(each and each not in _PLACEHOLDERS for each in letters)

    def _section_lines(self, markdown: str) -> Iterator[str]:
        section_level = 0
        for before, token in pairwise([Token("start", "", 0), *_MARKDOWN.parse(markdown)]):
            if before.type != "heading_open":
                if section_level:
                    yield from _visible(token).splitlines()
            elif before.level == 0:  # Not in a quote, which is someone else's words.
                level, title = int(before.tag[1]), _visible(token)
                if self._level in (0, level) and (match := self._title.match(title)):
                    section_level = level
                    yield title[match.end() :]
                elif level <= section_level:
                    section_level = 0


def _visible(token: Token) -> str:
    if token.type == "html_block":
        return html.unescape(_HIDDEN.sub("", token.content))
    if token.type == "inline":
        return "".join(map(_visible, token.children or ()))
    if token.type in ("softbreak", "hardbreak"):
        return "\n"
    return token.content if token.type in ("text", "code_inline", "fence") else ""
