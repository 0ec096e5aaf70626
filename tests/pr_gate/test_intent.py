import pytest

from safepoint.tools.pr_gate.intent import Heading


@pytest.mark.parametrize(
    "markdown",
    [
        "## Intent:\nStop the double charge.",
        "## Intent: stop the double charge",
        "\r\n\r\n     ## INTENT:\r\n\r\n     Stop it.\r\n",
        "# Title\nText\n## **Intent:**\n- Stop it\n## Tests\n",
        "## Intent:\n<!-- Say why -->\nStop it.\n---",
        "## Intent:\n### Goal\nStop it.",
        "## Intent:\n<p>Stop it.</p>",
        "## Intent:\n二重請求を止める",
        "## Intent:\n## Notes\n## Intent:\nStop it.",
    ],
)
def test_a_section_that_says_something(markdown):
    assert Heading("## Intent:").is_filled_in(markdown)


@pytest.mark.parametrize(
    "markdown",
    [
        "",
        "## Intent:",
        "## Intent:\n \u200b&nbsp;\n\n## Tests\nAll pass.",
        "## Intent:\n# Tests\nAll pass.",
        "## Intent:\n### Goal\n",
        "## Intent: <!-- Say why -->\n<!--\nin a few words\n-->",
        "## Intent:\n<!-- never closed\nwords",
        "## Intent:\nTODO\nN/A\n\n_No response_\n\n- [ ] ...\n\n---\n<br>",
        "<!--\n## Intent:\nHidden.\n-->",
        "```\n## Intent:\nAn example.\n```",
        "> ## Intent:\n> Quoted.",
        "Please add ## Intent: to this.",
        "### Intent:\nAnother level.",
        "## Intentional\nAnother word.",
    ],
)
def test_a_section_that_is_missing_hidden_or_empty(markdown):
    assert not Heading("## Intent:").is_filled_in(markdown)


def test_a_heading_without_marks_is_a_whole_word_at_any_level():
    assert Heading("Why").is_filled_in("#### Why\nTo stop it.")
    assert not Heading("Why").is_filled_in("#### Whys\nTo stop it.")
