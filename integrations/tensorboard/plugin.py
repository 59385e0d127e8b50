"""The `scaleguard` tab's routes."""

import time
from collections.abc import Callable
from os.path import splitdrive
from pathlib import Path
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import Request

from scaleguard.errors import ScaleGuardError
from scaleguard.present import page

from .liveness import as_it_stands, liveness
from .runs import RunList
from .tab import PLUGIN_NAME

# plotly.js is 5 MB, and changes only when its package is upgraded.
PLOTLY_CACHE_S = 3600


class Tab(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._runs = RunList(_roots(context), context.data_provider)

    def is_active(self) -> bool:
        """Whether there is any run folder. TensorBoard asks only if no event file has ScaleGuard's data."""
        return bool(self._runs.folders())

    def frontend_metadata(self) -> object:
        return base_plugin.FrontendMetadata(
            es_module_path="/tab.js", tab_name=PLUGIN_NAME, disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, object]:
        routes: dict[str, Callable[[Request], Any]] = {
            "/tab.js": _file(Path(__file__).with_name("tab.js"), "text/javascript"),
            "/update.js": _file(Path(__file__).with_name("update.js"), "text/javascript"),
            "/page.js": _file(page.SCRIPT, "text/javascript"),
            "/page.css": _file(page.STYLES, "text/css"),
            "/plotly.js": _file(page.plotly_script(), "text/javascript", PLOTLY_CACHE_S),
            "/state": self._state,
        }
        return {route: Request.application(answer) for route, answer in routes.items()}

    def _state(self, request: Request) -> object:
        """The runs, newest first, and the page of the one asked for, or of the newest."""
        asker = plugin_util.context(request.environ), plugin_util.experiment_id(request.environ)
        runs = self._runs.runs(asker)
        # Only a listed run is ever opened: the name in the request is a key, not a path.
        name = asked if (asked := request.args.get("run")) in runs else next(iter(runs), None)
        pulses = {one: self._runs.pulse(entry, asker) for one, entry in runs.items()}
        lives = {one: liveness(pulse, time.time()) for one, pulse in pulses.items() if pulse}
        labels = [_label(one, entry.given_name, lives.get(one)) for one, entry in runs.items()]
        state: dict[str, object] = {"runs": list(runs), "labels": labels, "run": name}
        if name is not None:
            if life := lives.get(name):
                state["liveness"] = life
            try:
                view = self._runs.view(runs[name], asker)
                state["html"] = page.body(as_it_stands(view, life) if life else view)
            except ScaleGuardError as error:
                state["error"] = str(error)
        return http_util.Respond(request, state, "application/json")


def _label(run: str, given_name: str, life: dict[str, str] | None) -> str:
    """A run's line in the selector."""
    label = f"{given_name} ({run})" if given_name else run
    return f"● live: {label}" if life and life["state"] == "live" else label


def _file(path: Path, content_type: str, expires_s: int = 0) -> Callable[[Request], Any]:
    return lambda request: http_util.Respond(request, path.read_bytes(), content_type, expires=expires_s)


def _roots(context: Any) -> dict[Path, str]:
    """The local folders being served, each with the prefix of its runs' names."""
    named = {context.logdir: ""} if context.logdir else {}
    for part in filter(None, (getattr(context.flags, "logdir_spec", None) or "").split(",")):
        name, colon, path = part.partition(":")
        has_name = colon and "/" not in name and not path.startswith("//") and not splitdrive(part)[0]
        named[path if has_name else part] = name if has_name else ""
    return {Path(path).expanduser().resolve(): name for path, name in named.items() if "://" not in path}
