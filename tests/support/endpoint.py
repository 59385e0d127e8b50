"""A real HTTP server on this machine, which keeps what it is sent."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0-B0-s3cr3t"


@contextlib.contextmanager
def endpoint(status=lambda number: 200):
    """Runs the server. `status` maps each request's number to its status code, or to None for no answer."""
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append(self)
            if (answer := status(len(server.requests))) is None:
                released.wait()
                return
            if answer == 200 and self.command == "POST":
                server.posts.append(json.loads(body))
            self.send_response(answer)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.posts = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            released.set()
            server.shutdown()
