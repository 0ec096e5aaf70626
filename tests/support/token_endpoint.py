"""An OAuth token endpoint on loopback, whose tokens a broker's built-in validator takes."""

import base64
import contextlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote_plus

from safepoint.local.ports import HOST

SCOPE = "kafka"
CLIENT_ID, CLIENT_SECRET = "agent:1", "hunter2 +/:%&="
ISSUED = []  # Every token that was made, so that tests can search for leaks.


def new_token(seconds=300, scope=SCOPE):
    """Return an unsigned JWT."""
    claims = {"sub": "agent", "scope": scope, "exp": time.time() + seconds, "jti": secrets.token_hex(8)}
    parts = [base64.urlsafe_b64encode(json.dumps(each).encode()).decode() for each in ({"alg": "none"}, claims)]
    ISSUED.append(".".join([*(each.rstrip("=") for each in parts), ""]))
    return ISSUED[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        endpoint = self.server
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        given = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        client_id, secret = map(unquote_plus, given.split(":"))
        endpoint.requests += 1
        if endpoint.reply:
            status, body = endpoint.reply
        elif (client_id, secret, form["grant_type"]) != (CLIENT_ID, CLIENT_SECRET, ["client_credentials"]):
            status, body = 401, {"error": "invalid_client", "error_description": f"{secret} is not its secret"}
        else:
            token = new_token(endpoint.seconds, form.get("scope", ["none"])[0])
            status, body = 200, {"access_token": token, "expires_in": endpoint.seconds}
        self.send_response(status)
        self.send_header("Location", endpoint.url)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def token_endpoint(tls_context=None):
    """Yield a server with a `url` and a count of `requests`. Set its tokens' `seconds`, or a fixed `reply`."""
    with ThreadingHTTPServer((HOST, 0), _Handler) as endpoint:
        if tls_context:
            endpoint.socket = tls_context.wrap_socket(endpoint.socket, server_side=True)
        scheme = "https" if tls_context else "http"
        endpoint.url = f"{scheme}://{HOST}:{endpoint.server_port}/{secrets.token_hex(4)}"
        endpoint.requests, endpoint.seconds, endpoint.reply = 0, 300, None
        threading.Thread(target=endpoint.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield endpoint
        finally:
            endpoint.shutdown()
