"""A loopback server with Ollama's native routes. Its replies have the shapes that Ollama 0.24 sends."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def said(content="", **more):
    return {"message": {"role": "assistant", "content": content, **more}, "done": False}


def called(name, **arguments):
    return said(tool_calls=[{"id": "call_1", "function": {"index": 0, "name": name, "arguments": arguments}}])


def done(reason="stop", prompt=10, output=2):
    return said() | {"done": True, "done_reason": reason, "prompt_eval_count": prompt, "eval_count": output}


class OllamaServer(ThreadingHTTPServer):
    """`reply` is `(status, error)`, or the lines of a stream: objects, or bytes to send as they are.

    With `hold`, a stream stays open after its last line. `hung_up` is set once its client has left.
    """

    def __init__(self, reply, *, trained=131_072, parameters="", hold=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.hold = reply, hold
        facts = {"general.architecture": "llama", "llama.context_length": trained}
        self.shown, self.times_shown = (200, {"parameters": parameters, "model_info": facts}), 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.headers = [], []
        self.hung_up = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        self.hung_up.set()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body["model"] == "absent":
            return self._send(404, [{"error": "model 'absent' not found"}])
        if self.path == "/api/show":
            server.times_shown += 1
            return self._send(server.shown[0], [server.shown[1]])
        server.bodies.append(body)
        server.headers.append(self.headers)
        if isinstance(server.reply, tuple):
            return self._send(server.reply[0], [{"error": server.reply[1]}])
        self._send(200, server.reply)
        if server.hold:
            self.rfile.read(1)
            server.hung_up.set()
        return None

    def _send(self, status, lines):
        self.send_response(status)
        self.end_headers()
        for line in lines:
            self.wfile.write(line if isinstance(line, bytes) else json.dumps(line).encode() + b"\n")

    def log_message(self, *arguments):
        pass
