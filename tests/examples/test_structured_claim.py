import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "structured_claim.py"


async def test_the_retyped_quote_is_committed_and_the_altered_one_is_held(capsys):
    await runpy.run_path(str(EXAMPLE))["main"](None)
    assert capsys.readouterr().out.splitlines() == [
        "intent: stated 0.99, from log-probabilities 0.94",
        'intent = refund, quoting "i\u2019d like my money back": committed []',
        "amount = 89.0, quoting \"I paid 89 for it\": queued_for_review ['evidence_not_found']",
    ]
