"""The base of every adapter. It has the options, starts and ends the runs, and gives `.report`."""

import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaleguard.autostart.environment import is_tuned, steps_to_stop_after
from scaleguard.errors import ScaleGuardError
from scaleguard.live.faults import LOG, Faults
from scaleguard.live.lookout import LOOKOUT
from scaleguard.live.options import read_options, switched
from scaleguard.live.unread import unread_variables
from scaleguard.records.report import Report

from .sinks import before_closing, make_sinks, prometheus_sinks, require_installed

if TYPE_CHECKING:
    from scaleguard.live.session import Session
    from scaleguard.measure.loop import Loop, Setting

    from .loggers import LoggerSink

TRAINS_ON = "ended its run when the program closed its tracker, and does not measure the steps that follow"


class Guard:
    def __init__(
        self,
        *,
        name: str | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        hang_timeout: float | None = None,
        on_hang: str | None = None,
        batch_size: int | Callable[[Any], int] | None = None,
        flops_per_step: float | None = None,
        peak_flops: float | None = None,
        warmup_steps: int | None = None,
        sinks: Sequence[Any] | None = None,
        prometheus: str | os.PathLike[str] | None = None,
        webhook: str | None = None,
        summary: bool | None = None,
        ignore: Sequence[str] | None = None,
        thresholds: Mapping[str, float] | None = None,
        rules: Sequence[Any] | None = None,
        baseline: str | os.PathLike[str] | None = None,
        max_disk_mb: float | None = None,
        store: Any = None,
    ) -> None:
        """Options left at None come from SCALEGUARD_<OPTION> where that is set. A wrong one raises at once.

        Args:
            name: A label for the run, by which reports and comparisons call it. Default: none.
            output_dir: Where each run gets a new folder. Default "scaleguard_logs".
            hang_timeout: Seconds without progress after which a hang is explained. Default 120.
            on_hang: "explain", or "exit" to end a hung job with status 75 after that. Default "explain".
            batch_size: Samples in one rank's batch, or a function of the batch. Default: read from the batch.
            flops_per_step: Of forward and backward on one replica's batch. Default: counted from shapes.
            peak_flops: FLOPs a second of one device, for `mfu`. Default: by its name and the precision.
            warmup_steps: First steps that the figures leave out. Default 5.
            sinks: Any of "tensorboard", "clearml", "wandb", "mlflow", "loggers" (the trainer's own) and
                instances of `scaleguard.Sink`. Default: each of the named ones that the job has.
            prometheus: A file or folder for the node exporter, or a Pushgateway's address. Default: none.
            webhook: A URL to post alerts to, such as Slack's. It is never recorded. Default: none.
            summary: Whether to print the summary at the end. Default True.
            ignore: Names of rules to leave out, your own included.
            thresholds: Shares of wall time where a severity begins, by "warning" or "straggler.warning".
            rules: Instances of `scaleguard.Rule` to run beside the built-in ones.
            baseline: A run to compare with. Default: earlier runs of the same job in `output_dir`.
            max_disk_mb: Size of a run's records past which old steps are thinned. Default 256.
            store: A `torch.distributed.Store` or "host:port" to exchange records through. Default: the job's
                own store, or under Horovod a folder in `output_dir`.
        """
        self._options = read_options(locals())
        if switched() is not False:
            require_installed(self._options)
        for text in unread_variables():
            LOG.warning("%s", text)
        # This ends the names of the object's run folders, so that a parent can find its spawned child's.
        self._token = os.urandom(3).hex()
        self._session: Session | None = None
        self._loop: Loop | None = None  # while this object measures a run
        self._report: Report | None = None
        self._ran_here = self._broken = False
        self._constructed()
        self._process = os.getpid()
        self._look_out(is_new=True)

    @property
    def report(self) -> Report | None:
        """The diagnosis of the latest run: on rank 0, and in the parent of spawned ranks. Otherwise None."""
        if self._session is not None:
            return self._session.report
        if not self._ran_here:
            return self._stored_report()
        own = self._report
        return (own and own.run_dir and self._stored_report(after=Path(own.run_dir).name)) or own

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": None, "_loop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Starts watching for hangs in a spawned rank, which unpickles its guard before the rendezvous."""
        self.__dict__.update(state)
        if multiprocessing.current_process().name != "MainProcess" and state.get("_process") != os.getpid():
            self._look_out()

    def _look_out(self, is_new: bool = False) -> None:
        """Watch the calling thread outside training too, until `_done`."""
        try:
            if switched() is not False:
                LOOKOUT.watch(self._options, self, is_new)
        except Exception as error:
            Faults().warn("cannot watch for hangs outside training", error)

    def _done(self, at_once: bool = True) -> None:
        """Stop watching for hangs as the trainer returns.

        `at_once=False` says that user code is still to run.
        """
        LOOKOUT.release(at_once)

    def _constructed(self) -> None:
        """A hook for adapters, whose own `__init__` would hide the options from LightningCLI."""

    def _start(
        self,
        describe: "Callable[[], Setting]",
        watch: "Callable[[Loop], None]",
        log_dir: Callable[[], Path | None] = lambda: None,
        loggers: "Callable[[], Sequence[LoggerSink]]" = tuple,
        tracker_closes: Callable[[], None] | None = None,
    ) -> None:
        """Begin a run on this rank, and set `_loop`, unless ScaleGuard is off or measures another trainer.

        `watch` connects the trainer's events to the loop. `log_dir` gives the folder of the trainer's logs.
        `loggers` gives the sinks for the trainer's own loggers, and is called after `describe`.
        `tracker_closes` is called before the program closes a tracker that the run logs to.
        """
        if self._broken or switched() is False:
            return
        session = None
        sinks: list[Any] = []

        def make_the_sinks() -> list[Any]:
            sinks.extend(self._sinks(log_dir, loggers))
            return sinks

        def describe_as_tuned() -> "Setting":
            from scaleguard.tune.job import applying

            applying.run_begins(setting := describe())
            return setting

        def connect(loop: "Loop") -> None:
            watch(loop)
            if is_tuned():
                from scaleguard.tune.job import applying

                loop.on_stop(applying.run_ends)
            if tracker_closes:
                before_closing(sinks, loop, tracker_closes)
            if (steps := steps_to_stop_after()) is not None:
                loop.last_step = self._options.warmup_steps + steps, self._exit
            self._loop = loop

        try:
            from scaleguard.live.session import Session

            self._look_out()
            if (new := Session(self._options, self._token)).claim():
                session = self._session = new
                self._report, self._ran_here = None, True
                session.start(describe_as_tuned if is_tuned() else describe, connect, make_the_sinks)
        except BaseException as error:
            if session is not None:
                self._finish(failed=True, summary=False)
            if not isinstance(error, Exception):
                raise
            Faults().warn("could not start", error)
            self._done()
            self._broken = True

    def _finish(self, failed: bool, summary: bool = True) -> Callable[[], None]:
        """End the run, if there is one.

        Returns a function that prints the summary, for use with `summary=False`.
        """
        if (session := self._session) is None:
            return lambda: None
        try:
            try:
                session.finish(failed)
            finally:
                session.stop(failed)  # This has nothing to do unless a signal has cut `finish` short.
        except Exception as error:
            session.faults.warn("could not finish its run", error)
        finally:
            self._session, self._loop, self._report = None, None, session.report
        if failed:
            LOOKOUT.release(failed=True)
        if summary:
            session.print_summary()
        return session.print_summary

    def _exit(self) -> None:
        self._finish(failed=False)
        raise SystemExit(0)

    def _sinks(
        self, log_dir: Callable[[], Path | None], loggers: "Callable[[], Sequence[LoggerSink]]"
    ) -> list[Any]:
        try:
            return [*make_sinks(self._options.sinks, log_dir(), loggers()), *prometheus_sinks(self._options)]
        except Exception as error:
            Faults().warn("could not set up its trackers", error)
            return [sink for sink in self._options.sinks or () if not isinstance(sink, str)]

    def _stored_report(self, after: str = "") -> Report | None:
        """The stored report of the latest run of spawned ranks. Folder names sort by time."""
        from scaleguard.storage.documents import read_document
        from scaleguard.storage.presence import PRESENCE_FILE
        from scaleguard.storage.writer import REPORT_FILE

        try:
            paths = sorted(self._options.output_dir.glob(f"*{self._token}/{REPORT_FILE}"))
            if not paths or (folder := paths[-1].parent).name <= after:
                return None
            if not (folder / PRESENCE_FILE).exists():
                return read_document(paths[-1], Report)
            # A run that has not ended may have been killed, which its own report cannot say.
            from scaleguard.diagnose.stored import read_report

            return read_report(folder)
        except (OSError, ScaleGuardError):
            return None
