"""A stand-in for GitHub's REST API on loopback, with its paging and its shapes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
import typer
from typer.testing import CliRunner

from safepoint.cli.pr_gate import pr_gate

TOKEN = "test-token"


class StandIn(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/api/v3"
        self.reset()

    def reset(self):
        self.pull = {
            "user": {"login": "author", "type": "User"},
            "body": "## Intent:\nStop the double charge.",
            "head": {"sha": "b" * 40, "label": "acme:fix"},
            "labels": [{"name": "ai-generated"}],
        }
        paths = ("pulls/7/reviews", "pulls/7/comments", "pulls/7/commits", "issues/7/comments", "issues/7/events")
        self.lists = {path: [] for path in paths}
        self.others = []  # The repository's other pull requests.
        self.permissions = {"reader": "read", "stranger": "none", "admin": "admin", "gone": None}
        self.broken = {}  # From a path to its status, body and headers.
        self.statuses = []
        self.links_to = self.url

    def get(self, path, query):
        if path == "pulls/7":
            return 200, self.pull, {}
        if path == "pulls":
            pulls = [self.pull | {"number": 7, "state": "open"}, *self.others]
            pulls = [each for each in pulls if each["state"] == query["state"]]
            return 200, [each for each in pulls if query.get("head") in (None, each["head"]["label"])], {}
        if path.startswith("collaborators/") and (permission := self.permissions.get(path.split("/")[1], "write")):
            return 200, {"permission": permission}, {}
        if path not in self.lists:
            return 404, {"message": "Not Found"}, {}
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        link = f'<{self.links_to}/repos/acme/shop/{path}?per_page={size}&page={page + 1}>; rel="next"'
        more = page * size < len(self.lists[path])
        return 200, self.lists[path][(page - 1) * size : page * size], {"Link": link} if more else {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = url.path.removeprefix("/api/v3/repos/acme/shop/")
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, body, headers = 401, {"message": "Bad credentials"}, {}
        elif path in self.server.broken:
            status, body, headers = self.server.broken[path]
        elif self.command == "POST":
            self.server.statuses.append({"path": path, **json.loads(sent)})
            status, body, headers = 201, {}, {}
        else:
            status, body, headers = self.server.get(path, dict(parse_qsl(url.query)))
        if status is None:
            return  # Hangs up.
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def stand_in():
    with StandIn() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def github(stand_in, monkeypatch, tmp_path):
    stand_in.reset()
    monkeypatch.setenv("GITHUB_API_URL", stand_in.url)
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The stand-in has no TLS, and loading every authority's certificate would be most of each test's time.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    return stand_in


@pytest.fixture
def gate(github):
    """Runs the command against the stand-in, and gives its exit status and what it printed."""
    app = typer.Typer()
    app.command()(pr_gate)

    def run(*options):
        done = CliRunner().invoke(app, ["--repo", "acme/shop", "--pr", "7", *options], catch_exceptions=False)
        return done.exit_code, done.stdout

    return run
