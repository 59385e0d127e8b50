"""Enough of a ClearML server, on loopback, for the real SDK to run a task and to fetch its artifacts.

As on a real one (2.3), an edit replaces the whole list of tags, a replaced artifact's file stays, a single
value shows only at its own iteration, a plot replaces one of the same names and iteration, and requests have
a limit.
"""

import contextlib
import email
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import jwt

ROOT = Path(__file__).parents[2]
SINGLE_ITERATION = -(2**31)
MAX_REQUEST_BYTES = 15 * 2**20
MIN_NAME_LENGTH = 3


def start_task(env: dict[str, str] | None = None, name: str = "job", **options):
    """Starts a task. Call it in a separate process, as ClearML patches globally. `env` is a `clearml_env`."""
    if env:
        for name in [name for name in os.environ if name.startswith(("CLEARML_", "TRAINS_"))]:
            del os.environ[name]
        os.environ.update({name: value for name, value in env.items() if name.startswith("CLEARML_")})
        os.environ.update({name: env[name] for name in ("HOME", "NO_PROXY", "no_proxy")})
    from clearml import Task

    # Finding the repository is what makes ClearML look for updates over the network.
    quiet = {"auto_resource_monitoring": False, "auto_connect_frameworks": {"detect_repository": False}}
    return Task.init("tests", name, **{"reuse_last_task_id": False} | quiet | options)


def clearml_env(home: Path, server: "Server | None" = None, quick: bool = True) -> dict[str, str]:
    """An environment with no ClearML settings but these: offline, or against `server`.

    `quick` reports from a thread. By default ClearML uses a process, which takes ten seconds to end.
    """
    home.mkdir(parents=True, exist_ok=True)
    (home / "clearml.conf").write_text(f"sdk.development.report_use_subprocess: {str(not quick).lower()}\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CLEARML_", "TRAINS_"))}
    env |= {"HOME": str(home), "PYTHONPATH": str(ROOT), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    if server is None:
        return env | {"CLEARML_OFFLINE_MODE": "1"}
    hosts = {f"CLEARML_{kind}_HOST": server.url for kind in ("API", "WEB")}
    keys = {"CLEARML_API_ACCESS_KEY": "test", "CLEARML_API_SECRET_KEY": "test"}
    return env | hosts | keys | {"CLEARML_FILES_HOST": f"{server.url}/files"}


def python(folder: Path, env: dict[str, str], *arguments: str) -> subprocess.CompletedProcess:
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=120
    )


def offline_session(home: Path) -> Path:
    (session,) = (path for path in home.glob(".clearml/cache/offline/*") if path.is_dir())
    return session


def offline_events(session: Path) -> list[dict]:
    return [
        event for line in (session / "metrics.jsonl").read_text().splitlines() for event in json.loads(line)
    ]


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tasks: dict[str, dict] = {}
        self.events: list[dict] = []
        self.files: dict[str, bytes] = {}  # by path
        self.received_bytes = 0
        self.answering = threading.Event()  # clear it, and requests hang
        self.answering.set()

    def handle_error(self, request, client_address) -> None:
        """Ignores errors, which come from clients that were killed while they waited."""

    def single_values(self, task_id: str) -> dict[str, float]:
        own = (
            event
            for event in self.events
            if event["task"] == task_id and event["type"] == "training_stats_scalar"
        )
        return {event["variant"]: event["value"] for event in own if event["iter"] == SINGLE_ITERATION}

    def artifact(self, task_id: str, key: str) -> bytes:
        (uri,) = (one["uri"] for one in self.tasks[task_id]["execution"]["artifacts"] if one["key"] == key)
        return self.files[_file_key(uri.removeprefix(self.url))]

    def answer(self, action: str, body: bytes) -> dict | None:
        if action == "events.add_batch":
            batch = [json.loads(line) for line in body.splitlines() if line.strip()]
            if len(body) > MAX_REQUEST_BYTES or not all(event.get("task") in self.tasks for event in batch):
                return None
            self.events += batch
            for event in batch:
                task = self.tasks[event["task"]]
                task["last_iteration"] = max(task.get("last_iteration", 0), event.get("iter", 0))
            return {"added": len(batch), "errors": 0}
        asked = json.loads(body or "{}")
        task = self.tasks.get(asked.get("task"))
        match action:
            case "auth.login":
                claims = {"exp": time.time() + 86_400, "api_version": "2.23", "server_version": "2.0.0"}
                return {"token": jwt.encode(claims, "0" * 32)}
            case "projects.get_all":
                return {"projects": [{"id": "0" * 32, "name": "tests"}]}
            case "projects.get_by_id":
                return {"project": {"id": "0" * 32, "name": "tests"}}
            case "tasks.create" if len(asked["name"]) < MIN_NAME_LENGTH:
                return None
            case "tasks.create":
                new = uuid.uuid4().hex
                blank = {"status": "created", "tags": [], "execution": {"artifacts": []}, "output": {}}
                self.tasks[new] = blank | asked | {"id": new}
                return {"id": new}
            case "events.get_task_plots":
                titles = [one["metric"] for one in asked["metrics"]]
                own = [event for event in self.events if event["task"] == asked["task"]]
                return {
                    "plots": [event for event in own if event["type"] == "plot" and event["metric"] in titles]
                }
            case "tasks.get_by_id":
                return task and {"task": task}
            case "tasks.get_all":
                return {"tasks": [self.tasks[one] for one in asked.get("id") or () if one in self.tasks]}
            case "tasks.edit" | "tasks.update":
                task.update({key: value for key, value in asked.items() if key not in ("task", "force")})
            case "tasks.started" | "tasks.completed":
                task["status"] = "in_progress" if action == "tasks.started" else "completed"
            case "tasks.add_or_update_artifacts":
                merged = {one["key"]: one for one in task["execution"]["artifacts"] + asked["artifacts"]}
                task["execution"]["artifacts"] = list(merged.values())
        return {"updated": 1}


def _file_key(path: str) -> str:
    return unquote(path).lstrip("/").removeprefix("files/").lstrip("/")


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.answering.wait()
        self.server.received_bytes += len(body)
        if not self.path.startswith("/files"):
            data = self.server.answer(self.path.rpartition("/")[2].partition("?")[0], body)
            code = 400 if data is None else 200
            meta = {
                "id": "0",
                "trx": "0",
                "endpoint": {"name": self.path, "requested_version": "2.23", "actual_version": "2.23"},
            }
            meta |= {
                "result_code": code,
                "result_subcode": 0,
                "result_msg": "Invalid task id" if data is None else "OK",
            }
            self._send(code, json.dumps({"meta": meta, "data": data or {}}).encode())
        elif self.command == "POST":
            form = email.message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
            )
            for part in form.get_payload():
                self.server.files[_file_key(part.get_filename())] = part.get_payload(decode=True)
            self._send(200, b"[]")
        else:
            content = self.server.files.get(_file_key(self.path))
            self._send(404 if content is None else 200, content or b"")

    do_GET = do_HEAD = do_POST

    def _send(self, code: int, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments) -> None:
        pass


@contextlib.contextmanager
def clearml_server() -> Iterator[Server]:
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
