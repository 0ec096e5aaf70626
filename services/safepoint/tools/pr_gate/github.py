"""The few calls of GitHub's REST API that the gate makes, for one pull request."""

import functools
import re
from collections.abc import Iterator
from typing import Any, Literal, TypeVar
from urllib.parse import quote, urlencode

import httpx2
from pydantic import AwareDatetime, BaseModel, TypeAdapter, ValidationError

from safepoint.core.errors import ConfigError, InvalidArgument, NotFound, Unavailable

_REQUEST_SECONDS = 20
_PAGES_MAX = 300
_DESCRIPTION_CHARS_MAX = 140

Shape = TypeVar("Shape")


class User(BaseModel):
    login: str
    type: str


class Label(BaseModel):
    name: str


class Head(BaseModel):
    sha: str
    label: str | None = None  # OWNER:BRANCH


class Comment(BaseModel):
    user: User | None = None  # None once the account is deleted.
    body: str | None = None


class PullRequest(Comment):
    head: Head
    labels: list[Label]
    commits: int = 0  # How many it has. A list of pull requests leaves this out.


class ListedPullRequest(PullRequest):
    number: int
    merged_at: AwareDatetime | None = None


class Review(Comment):
    id: int | None = None
    state: str
    commit_id: str | None = None
    submitted_at: AwareDatetime | None = None


class DismissedReview(BaseModel):
    review_id: int
    state: str  # Before it was dismissed.


class Event(BaseModel):
    event: str
    actor: User | None = None
    created_at: AwareDatetime | None = None
    label: Label | None = None
    dismissed_review: DismissedReview | None = None


class Commit(BaseModel):
    sha: str | None = None
    # Empty or None for an e-mail address that no account has.
    author: dict[str, Any] | None = None
    committer: dict[str, Any] | None = None


class Permission(BaseModel):
    permission: str


def connect(api_url: str, token: str) -> httpx2.Client:
    if not re.fullmatch(r"[!-~]+", token):
        raise ConfigError("Set GITHUB_TOKEN to a token that can read the repository's pull requests.")
    if not re.match(r"https?://[^/]", api_url):
        raise ConfigError("Set GITHUB_API_URL to the API's address, such as https://github.example.com/api/v3.")
    headers = {
        "Authorization": f"Bearer {token}",
        "Accept": "application/vnd.github+json",
        "X-GitHub-Api-Version": "2022-11-28",
    }
    # A renamed repository redirects. httpx2 keeps the token from any other host.
    return httpx2.Client(base_url=api_url, headers=headers, timeout=_REQUEST_SECONDS, follow_redirects=True)


class GitHub:
    def __init__(self, client: httpx2.Client, repo: str, number: int) -> None:
        if not re.fullmatch(r"[\w-]+/(?!\.+$)[\w.-]+", repo, re.ASCII):
            raise InvalidArgument("Write --repo as OWNER/NAME.")
        self._client, self._number = client, number
        self._repo = f"repos/{repo}"
        self._pull, self._issue = f"{self._repo}/pulls/{number}", f"{self._repo}/issues/{number}"
        self.can_write = functools.cache(self._can_write)

    def pull_request(self) -> PullRequest:
        return _read(PullRequest, self._request("GET", self._pull))

    def reviews(self) -> list[Review]:
        return list(self._pages(list[Review], f"{self._pull}/reviews"))

    def comments(self) -> Iterator[Comment]:
        """Yield the comments in the conversation, then those on the diff."""
        yield from self._pages(list[Comment], f"{self._issue}/comments")
        yield from self._pages(list[Comment], f"{self._pull}/comments")

    def events(self, number: int | None = None) -> list[Event]:
        """Return the events of this pull request, or of another, oldest first."""
        events = list(self._pages(list[Event], f"{self._repo}/issues/{number or self._number}/events"))
        if all(event.created_at for event in events):  # GitHub promises no order.
            events.sort(key=lambda event: event.created_at or 0)
        return events

    def commits(self) -> list[Commit]:
        """Return the pull request's commits. GitHub lists at most 250."""
        return list(self._pages(list[Commit], f"{self._pull}/commits"))

    def other_unmerged(self, branch: str | None) -> list[ListedPullRequest]:
        """Return the other open pull requests, and those from this branch that were closed without a merge."""
        path = f"{self._repo}/pulls"
        listed = list(self._pages(list[ListedPullRequest], path, state="open"))
        if branch:
            listed += self._pages(list[ListedPullRequest], path, state="closed", head=branch)
        return [each for each in listed if each.number != self._number and each.merged_at is None]

    def _can_write(self, login: str) -> bool:
        try:
            response = self._request("GET", f"{self._repo}/collaborators/{quote(login, safe='')}/permission")
        except NotFound:
            return False
        return _read(Permission, response).permission in ("admin", "write")

    def set_status(self, sha: str, context: str, state: Literal["success", "failure", "error"], why: str) -> None:
        description = why if len(why) <= _DESCRIPTION_CHARS_MAX else why[: _DESCRIPTION_CHARS_MAX - 1] + "…"
        status = {"state": state, "context": context, "description": description}
        self._request("POST", f"{self._repo}/statuses/{sha}", json=status)

    def _pages(self, shape: type[list[Shape]], path: str, **query: str) -> Iterator[Shape]:
        url = f"{path}?{urlencode({'per_page': 100, **query})}"
        for _ in range(_PAGES_MAX):
            response = self._request("GET", url)
            yield from _read(shape, response)
            if "next" not in response.links:
                return
            following, api = response.url.join(response.links["next"]["url"]), self._client.base_url
            if (following.scheme, following.netloc) != (api.scheme, api.netloc):
                raise Unavailable(f"The next page of {path} is not at GITHUB_API_URL, so it does not get the token.")
            url = str(following)
        raise Unavailable(f"{path} has over {_PAGES_MAX} pages. Open a new pull request.")

    def _request(self, method: str, url: str, **options: Any) -> httpx2.Response:
        try:
            response = self._client.request(method, url, **options)
        except httpx2.HTTPError as error:
            raise Unavailable(f"GitHub did not answer ({type(error).__name__}). Check GITHUB_API_URL.") from None
        if response.is_success:
            return response
        problem = f"GitHub answered {response.status_code} to {method} {response.url.path}."
        if response.status_code == 404:
            raise NotFound(f"{problem} Check --repo and --pr, and that GITHUB_TOKEN can see the repository.")
        limited = "retry-after" in response.headers or response.headers.get("x-ratelimit-remaining") == "0"
        if response.status_code in (401, 403) and not limited:
            raise ConfigError(f"{problem} Check GITHUB_TOKEN and its permissions.")
        raise Unavailable(f"{problem} {'The rate limit is spent. ' if limited else ''}Try again later.")


def _read(shape: type[Shape], response: httpx2.Response) -> Shape:
    try:
        return TypeAdapter(shape).validate_json(response.content)
    except ValidationError:
        raise Unavailable(f"The answer to {response.url.path} is not GitHub's. Check GITHUB_API_URL.") from None
