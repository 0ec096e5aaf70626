"""An OpenAI-compatible endpoint that replays the assistant's side of one scripted conversation."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


def _calls(name: str, **arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": f"call_{name}", "type": "function", "function": function}]}


TURNS = [
    _calls("get_order", order="1042"),
    _calls("refund", order="1042", amount=39),
    {"role": "assistant", "content": "I am sorry about the kettle. I have refunded the full 39."},
]


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        roles = [message["role"] for message in request["messages"]]
        turn = roles.count("assistant")
        # A real provider also refuses a conversation in which a tool's answer is missing or repeated.
        if turn >= len(TURNS) or roles != ["user", *["assistant", "tool"] * turn]:
            self._send(400, {"error": {"message": f"The script has no reply to {roles}."}})
            return
        reason = "tool_calls" if "tool_calls" in TURNS[turn] else "stop"
        choices = [{"index": 0, "message": TURNS[turn], "finish_reason": reason}]
        reply = {"id": f"replay-{turn}", "object": "chat.completion", "created": 0, "model": request["model"]}
        self._send(200, reply | {"choices": choices})

    def _send(self, status: int, data: dict[str, Any]) -> None:
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the example's output to its story."""


@contextlib.contextmanager
def replay_server() -> Iterator[str]:
    """Yields its base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Completions) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
