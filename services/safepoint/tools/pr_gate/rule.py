"""Decides whether one pull request may be merged."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TypeGuard

from safepoint.core.errors import Unavailable
from safepoint.tools.pr_gate.github import Commit, Event, GitHub, PullRequest, Review, User
from safepoint.tools.pr_gate.intent import Heading


@dataclass(frozen=True)
class Rule:
    label: str
    heading: Heading
    bots: frozenset[str]  # Machine accounts, which GitHub cannot tell from people. In lower case.
    strict: bool  # Whoever wrote or committed one of the commits counts as an author.


@dataclass(frozen=True)
class Judgement:
    passed: bool
    reasons: list[str]


class Judge:
    def __init__(self, github: GitHub, pull: PullRequest, rule: Rule) -> None:
        self._github = github
        self._pull = pull
        self._rule = rule

    def judge(self) -> Judgement:
        why_gated = self._why_gated()
        if why_gated is None:
            return Judgement(True, [f"It is not labelled {self._rule.label}."])
        reviews = [review for review in self._github.reviews() if review.state.upper() != "PENDING"]
        latest = self._latest_reviews(reviews)
        head = self._pull.head.sha
        objectors = [login for login, review in latest.items() if self._is_objection(review)]
        approvals = {
            login: review
            for login, review in latest.items()
            if review.state.upper() == "APPROVED" and self._is_independent(review.user)
        }
        of_head = {login: review for login, review in approvals.items() if review.commit_id == head}
        approvers = [login for login, review in of_head.items() if not self._predates_base(review)]

        reasons = []
        if not self._has_intent(reviews):
            reasons.append(f"Add a '{self._rule.heading.written}' section that says why, in the body or a comment.")
        if objectors:
            reasons.append(f"Changes are requested by {', '.join(objectors)}.")
        if of_head and not approvers:
            reasons.append(f"The approval by {', '.join(of_head)} is from before the base branch changed.")
        elif approvals and not approvers:
            reasons.append(f"The approval by {', '.join(approvals)} is of an earlier commit. Approve {head[:7]}.")
        elif not approvers:
            reasons.append(f"{head[:7]} needs the approval of a person with write access who is not its author.")
        if reasons:
            return Judgement(False, [*reasons, *why_gated])
        return Judgement(True, [f"The intent is stated, and {', '.join(approvers)} approved {head[:7]}."])

    @cached_property
    def _events(self) -> list[Event]:
        return self._github.events()

    @cached_property
    def _commits(self) -> list[Commit]:
        return self._github.commits()

    def _why_gated(self) -> list[str] | None:
        """Return None if the rule does not apply. Otherwise return what a reader could not tell from the labels."""
        if self._has_label(self._pull):
            return []
        if change := self._last_label_change(self._events):
            if self._is_removal_by_reviewer(change, self._pull):
                return None
            return [f"The label {self._rule.label} counts until a reviewer takes it off."]
        # A second pull request would merge the same code, and a status on its head commit shows on the first too.
        commits = {self._pull.head.sha, *(commit.sha for commit in self._commits)}
        for other in self._github.other_unmerged(self._pull.head.label):
            if other.head.sha not in commits:
                continue
            change = self._last_label_change(self._github.events(other.number))
            if self._has_label(other) or (change and not self._is_removal_by_reviewer(change, other)):
                return [f"It has the commits of #{other.number}, which was labelled {self._rule.label}."]
        return None

    def _has_label(self, pull: PullRequest) -> bool:
        return any(each.name.casefold() == self._rule.label.casefold() for each in pull.labels)

    def _last_label_change(self, events: list[Event]) -> Event | None:
        """Find the latest event for the label. An event keeps the label's old name, so a rename hides nothing."""
        label = self._rule.label.casefold()
        return next((each for each in reversed(events) if each.label and each.label.name.casefold() == label), None)

    def _is_removal_by_reviewer(self, change: Event, pull: PullRequest) -> bool:
        return change.event == "unlabeled" and self._is_independent(change.actor) and not _opened(change.actor, pull)

    def _latest_reviews(self, reviews: list[Review]) -> dict[str, Review]:
        """Return each reviewer's latest review. A comment does not replace a review, but a dismissal does."""
        opinions = [review for review in reviews if review.state.upper() != "COMMENTED"]
        if all(review.submitted_at for review in opinions):  # A review is listed by when it was begun.
            opinions.sort(key=lambda review: review.submitted_at or 0)
        return {review.user.login: review for review in opinions if self._is_reviewer(review.user)}

    def _is_objection(self, review: Review) -> bool:
        """Whether the review requests changes. Anyone with write access can dismiss one, so it matters who did."""
        if review.state.upper() != "DISMISSED":
            return review.state.upper() == "CHANGES_REQUESTED"
        for event in self._events:
            if (dismissed := event.dismissed_review) and dismissed.review_id == review.id:
                withdrawn = event.actor == review.user or self._is_independent(event.actor)
                return dismissed.state.upper() == "CHANGES_REQUESTED" and not withdrawn
        return False

    def _predates_base(self, review: Review) -> bool:
        """Whether the base branch was changed after the review, so that the same head commit merges other code."""
        changes = (event.created_at for event in self._events if event.event == "base_ref_changed")
        return any(not (at and review.submitted_at and at < review.submitted_at) for at in changes)

    def _has_intent(self, reviews: list[Review]) -> bool:
        is_filled_in = self._rule.heading.is_filled_in
        return is_filled_in(self._pull.body or "") or any(
            is_filled_in(comment.body or "")
            and self._is_person(comment.user)
            and (_opened(comment.user, self._pull) or self._github.can_write(comment.user.login))
            for comment in chain(reviews, self._github.comments())
        )

    def _is_independent(self, user: User | None) -> TypeGuard[User]:
        """Whether the user is a reviewer who has no commit in the pull request."""
        return self._is_reviewer(user) and not (self._rule.strict and user.login.lower() in self._commit_authors())

    def _commit_authors(self) -> set[str]:
        if self._pull.commits > len(self._commits):
            raise Unavailable(
                f"GitHub lists only {len(self._commits)} of its {self._pull.commits} commits, so their authors are "
                "unknown. Squash or split the pull request."
            )
        accounts = (account for commit in self._commits for account in (commit.author, commit.committer))
        return {account["login"].lower() for account in accounts if account and "login" in account}

    def _is_reviewer(self, user: User | None) -> TypeGuard[User]:
        return self._is_person(user) and not _opened(user, self._pull) and self._github.can_write(user.login)

    def _is_person(self, user: User | None) -> TypeGuard[User]:
        if user is None or user.type != "User":
            return False
        return not user.login.endswith("[bot]") and user.login.lower() not in self._rule.bots


def _opened(user: User, pull: PullRequest) -> bool:
    return pull.user is not None and user.login.lower() == pull.user.login.lower()
