"""Compares the shares of a report's groups, and says which differences are more than chance."""

from collections.abc import Iterator, Sequence
from typing import Literal

from safepoint.core.reports.results import Comparison, GroupFigures, Share
from safepoint.core.reports.shares import ERROR_RATE, difference_interval, share
from safepoint.core.reports.wording import SHARE_NAMES, percent

# Each comparison widens the intervals of all, and small groups can show little.
COMPARED_GROUPS_MAX = 5
_COMPARED_OUTCOMES_MAX = 8
# Not `repeat_contacts`: a run's labels cannot have caused the contact before it.
_COMPARED_SHARES = ("no_person", "handed_off", "tool_trouble", "came_back")


def compare(groups: Sequence[GroupFigures]) -> list[Comparison]:
    """Compare each of the next largest groups with the largest. Runs without the label take no part.

    Of twenty comparisons at 95% each, one would show a difference by chance alone. So they share the error rate, by
    Bonferroni's rule.
    """
    labelled = [each for each in groups if each.group is not None][:COMPARED_GROUPS_MAX]
    pairs = [(group, *each) for group in labelled[1:] for each in _paired_shares(group, labelled[0])]
    pairs = [each for each in pairs if each[2].of and each[3].of and each[2].count + each[3].count]
    return [
        _comparison(figure, str(group.group), str(labelled[0].group), own, other, ERROR_RATE / len(pairs))
        for group, figure, own, other in pairs
    ]


def _paired_shares(group: GroupFigures, baseline: GroupFigures) -> Iterator[tuple[str, Share, Share]]:
    def count(outcome: str, *groups: GroupFigures) -> int:
        return sum(each.outcomes[outcome].count for each in groups if outcome in each.outcomes)

    outcomes = sorted({*group.outcomes, *baseline.outcomes}, key=lambda name: (-count(name, group, baseline), name))
    for name in outcomes[:_COMPARED_OUTCOMES_MAX]:
        own, other = (share(count(name, each), each.runs - each.open) for each in (group, baseline))
        yield f"outcome={name}", own, other
    for name in _COMPARED_SHARES:
        yield name, getattr(group, name), getattr(baseline, name)


def _comparison(figure: str, group: str, baseline: str, own: Share, other: Share, error_rate: float) -> Comparison:
    own_share, other_share = own.count / own.of, other.count / other.of
    low, high = difference_interval(own, other, error_rate)
    verdict: Literal["higher", "lower", "unclear"] = "higher" if low > 0 else "lower" if high < 0 else "unclear"
    if verdict == "unclear":
        finding = f"No clear difference: it may be from {100 * low:+.1f} to {100 * high:+.1f} points."
    else:
        least, most = sorted((abs(low), abs(high)))
        finding = f"Clearly {verdict} with {group}, by {100 * least:.1f} to {100 * most:.1f} points."
    name = SHARE_NAMES.get(figure) or figure.replace("outcome=", "Outcome ", 1)
    return Comparison(
        figure=figure,
        group=group,
        baseline=baseline,
        share=own_share,
        baseline_share=other_share,
        difference=own_share - other_share,
        low=low,
        high=high,
        verdict=verdict,
        sentence=f"{name}: {percent(own_share)} with {group}, {percent(other_share)} with {baseline}. {finding}",
    )
