import json

import pytest

HEAD, EARLIER = "b" * 40, "a" * 40
INTENT = "## Intent:\nStop the double charge."


def user(login):
    return login and {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


def review(login, state="APPROVED", commit=HEAD, **more):
    return {"user": user(login), "state": state, "commit_id": commit, "body": "", **more}


def label_event(event, login, **more):
    return {"event": event, "actor": user(login), "label": {"name": "AI-Generated"}, **more}


def day(number):
    return f"2026-01-{number:02}T00:00:00Z"


@pytest.fixture
def approved(github):
    github.lists["pulls/7/reviews"] = [review("writer")]


@pytest.mark.parametrize(
    ("reviews", "status", "said"),
    [
        ([review("writer")], 0, "writer approved bbbbbbb"),
        ([review("admin")], 0, "admin approved"),
        ([review("writer"), review("writer", "COMMENTED"), review("writer", "PENDING")], 0, "writer approved"),
        ([review("writer", "CHANGES_REQUESTED", EARLIER), review("writer")], 0, "writer approved"),
        ([review("writer"), review("reader", "CHANGES_REQUESTED")], 0, "writer approved"),
        ([review("writer"), review("lint[bot]", "CHANGES_REQUESTED")], 0, "writer approved"),
        ([review("writer"), review("admin", "DISMISSED")], 0, "writer approved"),
        ([review("reader", "COMMENTED")] * 250 + [review("writer")], 0, "writer approved"),
        ([], 1, "needs the approval"),
        *(([review(login)], 1, "needs the approval") for login in ("Author", "reader", "gone", "lint[bot]", None)),
        ([review("writer"), review("writer", "DISMISSED")], 1, "needs the approval"),
        ([review("writer", commit=EARLIER)], 1, "of an earlier commit"),
        ([review("writer", commit=None)], 1, "of an earlier commit"),
        ([review("admin", "CHANGES_REQUESTED", EARLIER), review("writer")], 1, "requested by admin"),
        ([review("writer")] * 150 + [review("writer", "CHANGES_REQUESTED")], 1, "requested by writer"),
        (
            [
                review("writer", "CHANGES_REQUESTED", submitted_at="2026-01-02T00:00:00Z"),
                review("writer", submitted_at="2026-01-01T00:00:00Z"),
            ],
            1,
            "requested by writer",
        ),
    ],
)
def test_only_a_standing_approval_of_the_head_by_another_writer_counts(github, gate, reviews, status, said):
    github.lists["pulls/7/reviews"] = reviews
    got, printed = gate()
    assert (got, said in printed) == (status, True), printed


@pytest.mark.parametrize("place", ["issues/7/comments", "pulls/7/comments", "pulls/7/reviews"])
def test_the_intent_may_be_in_any_comment_by_the_author_or_a_writer(github, gate, approved, place):
    github.pull["body"] = None
    github.permissions["author"] = "read"
    comments = github.lists[place]
    comments += [review(login, "COMMENTED", body=INTENT) for login in ("stranger", "lint[bot]", None)] * 40
    status, printed = gate()
    assert (status, "Add a '## Intent:' section" in printed) == (1, True)
    for login in ("author", "admin"):
        comments.append(review(login, "COMMENTED", body=INTENT))
        assert gate()[0] == 0
        comments.pop()


def test_the_label_the_heading_and_machine_accounts_are_options(github, gate, approved):
    github.pull |= {"labels": [{"name": "By-Robot"}], "body": "### Why\nTo stop the double charge."}
    assert gate() == (0, "Passed. It is not labelled ai-generated.\n")
    assert gate("--label", "by-robot")[0] == 1
    assert gate("--label", "by-robot", "--heading", "### Why")[0] == 0
    assert gate("--label", "by-robot", "--heading", "### Why", "--bot", "Writer")[0] == 1


@pytest.mark.parametrize(
    ("remover", "status"),
    [("author", 1), ("committer", 1), ("reader", 1), ("lint[bot]", 1), (None, 1), ("writer", 0)],
)
def test_only_someone_who_could_approve_takes_the_label_off(github, gate, remover, status):
    github.pull["labels"] = []
    github.lists["pulls/7/commits"] = [{"author": user("committer")}]
    github.lists["issues/7/events"] = [{"event": "assigned", "actor": None}] * 150
    assert gate()[0] == 0
    github.lists["issues/7/events"] += [label_event("labeled", "lint[bot]"), label_event("unlabeled", remover)]
    got, printed = gate()
    assert (got, "counts until a reviewer takes it off" in printed) == (status, status == 1)


def test_the_label_counts_after_it_is_renamed_or_put_back(github, gate):
    github.pull["labels"] = [{"name": "renamed"}]
    github.lists["issues/7/events"] = [
        label_event("labeled", "admin", created_at=day(2)),
        label_event("unlabeled", "writer", created_at=day(1)),
    ]
    assert gate()[0] == 1
    github.broken["issues/7/events"] = (403, {}, {})
    assert gate()[0] == 2


def test_the_author_of_a_commit_cannot_approve_a_bots_pull_request(github, gate, approved):
    github.pull["user"] = user("coder[bot]")
    github.lists["pulls/7/commits"] = [{"author": {}, "committer": None}, {"author": user("admin")}]
    assert gate()[0] == 0
    github.pull["commits"] = 3
    status, printed = gate()
    assert (status, "only 2 of its 3 commits" in printed) == (2, True)
    github.lists["pulls/7/commits"].append({"author": None, "committer": user("Writer")})
    assert [gate(*options)[0] for options in ([], ["--strict"], ["--no-strict"])] == [1, 1, 0]


@pytest.mark.parametrize(
    ("other", "events", "status"),
    [
        ({}, [], 1),
        ({"head": {"sha": EARLIER, "label": "acme:other"}}, [], 1),
        ({"state": "closed"}, [], 1),
        ({"labels": []}, [label_event("unlabeled", "first-author")], 1),
        ({"labels": []}, [label_event("unlabeled", "writer")], 0),
        ({"labels": []}, [], 0),
        ({"state": "closed", "merged_at": day(1)}, [], 0),
        ({"head": {"sha": "c" * 40, "label": "acme:fix"}}, [], 0),
    ],
)
def test_the_same_commits_are_gated_in_a_second_pull_request(github, gate, other, events, status):
    github.others = [github.pull | {"number": 6, "state": "open", "user": user("first-author")} | other]
    github.lists |= {"issues/6/events": events, "pulls/7/commits": [{"sha": EARLIER}, {"sha": HEAD}]}
    github.pull["labels"] = []
    got, printed = gate()
    assert (got, "the commits of #6" in printed) == (status, status == 1)


@pytest.mark.parametrize(
    ("dismisser", "state", "status"),
    [("author", "changes_requested", 1), ("writer", "changes_requested", 0), ("author", "approved", 0)],
)
def test_the_author_cannot_dismiss_an_objection(github, gate, dismisser, state, status):
    github.lists["pulls/7/reviews"] = [review("admin", "DISMISSED", id=1), review("writer", id=2)]
    dismissal = {"actor": user(dismisser), "dismissed_review": {"review_id": 1, "state": state}}
    github.lists["issues/7/events"] = [{"event": "review_dismissed", **dismissal}]
    assert gate()[0] == status


@pytest.mark.parametrize(("approved_on", "status"), [(1, 1), (3, 0)])
def test_another_base_branch_needs_a_new_approval(github, gate, approved_on, status):
    github.lists["pulls/7/reviews"] = [review("writer", submitted_at=day(approved_on))]
    github.lists["issues/7/events"] = [{"event": "base_ref_changed", "actor": user("author"), "created_at": day(2)}]
    got, printed = gate()
    assert (got, "before the base branch changed" in printed) == (status, status == 1)


@pytest.mark.parametrize(
    ("path", "answer", "said"),
    [
        ("pulls/7", (404, {}, {}), "Check --repo and --pr"),
        ("pulls/7", (200, {"head": {"sha": HEAD}}, {}), "is not GitHub's"),
        ("pulls/7/reviews", (502, {}, {}), "answered 502"),
        ("pulls/7/reviews", (403, {}, {"X-RateLimit-Remaining": "0"}), "rate limit"),
        ("pulls/7/reviews", (None, None, None), "did not answer"),
        ("collaborators/writer/permission", (403, {}, {}), "Check GITHUB_TOKEN"),
        (f"statuses/{HEAD}", (403, {}, {}), "Check GITHUB_TOKEN"),
    ],
)
def test_an_api_error_is_neither_a_pass_nor_a_block(github, gate, approved, path, answer, said):
    github.broken[path] = answer
    status, printed = gate("--status", "pr-gate")
    assert (status, said in printed) == (2, True), printed
    assert {each["state"] for each in github.statuses} <= {"error"}


def test_bad_options_and_tokens_end_with_status_2(gate, approved, monkeypatch):
    for options in (["--repo", "shop"], ["--repo", "acme/.."], ["--pr", "0"], ["--label", " "], ["--heading", "##"]):
        assert gate(*options)[0] == 2, options
    for token in ("", "wrong-token", "two\nlines"):
        monkeypatch.setenv("GITHUB_TOKEN", token)
        status, printed = gate()
        assert (status, "GITHUB_TOKEN" in printed) == (2, True)
        assert not token or token not in printed


def test_the_token_does_not_follow_a_link_to_another_host(github, gate):
    github.lists["pulls/7/reviews"] = [review("writer")] * 101
    github.links_to = github.url.replace("127.0.0.1", "localhost")
    status, printed = gate()
    assert (status, "does not get the token" in printed) == (2, True)


def test_each_result_is_posted_on_the_head_commit(github, gate):
    github.pull["body"] = ""
    status, printed = gate("--status", "pr-gate", "--json")
    blocked = json.loads(printed)
    assert (status, blocked["result"], blocked["head"], len(blocked["reasons"])) == (1, "blocked", HEAD, 2)
    github.lists["pulls/7/reviews"] = [review("writer", body=INTENT)]
    assert gate("--status", "pr-gate")[0] == 0
    github.broken["pulls/7/reviews"] = (500, {}, {})
    assert gate("--status", "pr-gate")[0] == 2
    assert [each["state"] for each in github.statuses] == ["failure", "success", "error"]
    assert {(each["path"], each["context"]) for each in github.statuses} == {(f"statuses/{HEAD}", "pr-gate")}
    assert max(len(each["description"]) for each in github.statuses) == 140
