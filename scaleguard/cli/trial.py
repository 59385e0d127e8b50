"""Runs the user's command once, until it has trained enough, has failed or hangs."""

import contextlib
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..diagnose.hangs import explain
from ..errors import ScaleGuardError
from ..records import wording
from ..storage.listing import runs_in
from ..storage.reader import RunFolder
from ..trial.inside import KEEPER
from ..trial.journal import Journal
from ..trial.undo import JOURNAL, owning, undo

POLL_S = 0.2
# Once its run has finished, a launcher gets this long to end its ranks in order. Some would wait for ever.
GRACE_S = 5.0
# A command that is starting is alive while it prints, or keeps this share of a core busy.
BUSY_SHARE, LOOK_S = 0.1, 1.0
# Even so it must make a step within this long, or within the timeout if that is longer.
LONGEST_WITHOUT_STEP_S = 600.0
SHORTEST_START_S = 10.0
LOG_TAIL_BYTES, MAX_QUOTED, MAX_REMARKS = 2**18, 300, 2
NOTHING_TRAINED = "the command trained nothing that ScaleGuard could see"

_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)?([\w.]*(?:Error|Exception)(?:: .*)?)$", re.MULTILINE)
_TORCHRUN_FAILURE = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")


@dataclass(frozen=True)
class Outcome:
    run: RunFolder | None  # None where the trial has failed
    remark: str = ""  # why it has failed, or what else the user should know


class Trial:
    def __init__(self, log: Path, steps: int, timeout_s: float, ranks: int | None = None) -> None:
        """The runs go into the folder of `log`. With `ranks`, a run on another number of them fails."""
        self.log = log
        self._ranks, self._steps, self._folder, self._timeout_s = ranks, steps, log.parent, timeout_s
        self._earlier = set(runs_in(self._folder))
        self._usage = 0.0, 0.0, 0  # when it was last looked at, the CPU seconds, and the bytes printed
        self._alive_at = time.monotonic()

    def run(
        self, command: Sequence[str], environ: Mapping[str, str], progress: Callable[[int], None]
    ) -> Outcome:
        """Runs the command once.

        `progress` gets the number of measured steps several times a second, and may end the trial by raising.
        When this returns or raises, no process of the command is left, and its changes to files are undone.
        """
        journal = Journal(self._folder / JOURNAL)
        with owning(self._folder) as owner:
            journal.create()
            try:
                failure = self._keep([str(journal.folder), str(owner), *command], owner, environ, progress)
            finally:
                # The keeper process has already undone the changes, unless it was killed.
                if not_restored := undo(self._folder):
                    raise ScaleGuardError(
                        "\n".join(["the trial could not be undone in full.", *not_restored])
                    )
        outcome = self._outcome(failure)
        return Outcome(
            outcome.run, "; ".join(filter(None, [*journal.remarks()[-MAX_REMARKS:], outcome.remark]))
        )

    def _keep(
        self,
        arguments: Sequence[str],
        owner: int,
        environ: Mapping[str, str],
        progress: Callable[[int], None],
    ) -> str:
        """Runs the command under the keeper process. Returns why it failed, or "" if it did not."""
        with contextlib.ExitStack() as stack:
            # A Ctrl-C inside Popen would leave a process running that nobody waits for.
            with _interrupts_held(), self.log.open("wb") as log:
                keeper = subprocess.Popen(
                    [sys.executable, KEEPER, *arguments],
                    pass_fds=[owner],
                    env=environ,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                stack.callback(_end, keeper)
            given_up = self._watch(keeper, progress)
            status = keeper.poll()
        return given_up or (self._how_it_ended(status) if status else "")

    def _watch(self, keeper: "subprocess.Popen[bytes]", progress: Callable[[int], None]) -> str:
        """Returns once the command has ended or is to be ended, with the reason if it is given up."""
        seen, stepped_at = 0, time.monotonic()
        while True:
            if _ends_within(keeper, POLL_S):
                return ""
            now, runs = time.monotonic(), self._runs()
            progress(min(max(map(self._measured, runs), default=0), self._steps))
            if done := [
                run for run in runs if run.meta.state == "finished" and self._measured(run) >= self._steps
            ]:
                _ends_within(keeper, GRACE_S * (done[0].meta.world_size > 1))
                return ""
            going = [run for run in runs if run.meta.state == "running"]
            hang = next(filter(None, map(_hang_of, going)), "")
            # Before the first step, a long time without progress may be a download or a compilation.
            is_training = any(run.reported_steps() for run in going)
            if hang and is_training:
                return hang
            if (steps := sum(run.reported_steps() for run in runs)) != seen:
                seen, stepped_at = steps, now
            if is_training or self._is_active(keeper.pid, now):
                self._alive_at = now
            when, idle_s = "after its run" if seen else "before its first step", now - self._alive_at
            if idle_s > max(self._timeout_s, SHORTEST_START_S):
                return hang or f"the command hung {when}: it did nothing for {idle_s:.0f} s (--timeout)"
            if now - stepped_at > max(self._timeout_s, LONGEST_WITHOUT_STEP_S):
                return hang or f"the command made no training step for {now - stepped_at:.0f} s (--timeout)"

    def _is_active(self, pid: int, now: float) -> bool:
        then, before_s, printed = self._usage
        if now - then < LOOK_S:
            return False
        cpu_s = 0.0
        with contextlib.suppress(psutil.Error):
            for process in [keeper := psutil.Process(pid), *keeper.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    cpu_s += sum(process.cpu_times()[:4])  # These include the children that have ended.
        self._usage = now, cpu_s, self.log.stat().st_size
        return cpu_s - before_s >= BUSY_SHARE * (now - then) or self._usage[2] != printed

    def _runs(self) -> list[RunFolder]:
        found = []
        for path in set(runs_in(self._folder)) - self._earlier:
            with contextlib.suppress(ScaleGuardError):
                found.append(RunFolder(path))
        return found

    @staticmethod
    def _measured(run: RunFolder) -> int:
        return max(run.reported_steps() - run.meta.warmup_steps, 0)

    def _outcome(self, failure: str) -> Outcome:
        """The trial's outcome. Of several runs, as in a search for the learning rate, the longest counts."""
        runs = [run for run in self._runs() if run.reported_steps()]
        if not (run := max(runs, key=self._measured, default=None)):
            return Outcome(None, failure or NOTHING_TRAINED)
        measured, size = self._measured(run), run.meta.world_size
        has_its_size = self._ranks in (None, size)
        if not has_its_size and not failure:
            found = wording.count(size, "rank")
            if size == 1 < len(runs):
                return Outcome(None, f"its {len(runs)} processes trained alone, without a process group")
            return Outcome(
                None, f"the command trained on {found}: {{ranks}} must set the number of all ranks"
            )
        is_whole = run.meta.state == "finished" and has_its_size
        if is_whole and measured >= self._steps:
            return Outcome(run)
        if failure or not is_whole:
            return Outcome(None, failure or f"training broke off{self._quote()}")
        if not measured:
            return Outcome(
                None, f"the command ended after {wording.count(run.reported_steps(), 'step')}, in warm-up"
            )
        return Outcome(
            run, f"the command ended by itself, after {measured:,} of {self._steps:,} measured steps"
        )

    def _how_it_ended(self, status: int) -> str:
        how = f"ended with status {status}"
        if status - 128 in signal.valid_signals():
            how = f"was ended by signal {status - 128} ({signal.strsignal(status - 128)})"
        return f"the command {how}{self._quote()}"

    def _quote(self) -> str:
        """The line of the output that best says what went wrong. The first exception causes the others."""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - LOG_TAIL_BYTES, 0))
            text = file.read().decode(errors="replace").replace("\r", "\n")
        lines = [line for line in _EXCEPTION.findall(text) if "ChildFailedError" not in line]
        lines += [f"local rank {rank} ended with {code}" for code, rank in _TORCHRUN_FAILURE.findall(text)]
        lines += text.strip().splitlines()[-1:]
        return f": {lines[0].strip()[:MAX_QUOTED]}" if lines else ""


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A signal that would raise KeyboardInterrupt inside the block raises it at the block's end instead."""
    came: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.default_int_handler:
                stack.callback(signal.signal, number, signal.signal(number, lambda one, _: came.append(one)))
        yield
    if came:
        raise KeyboardInterrupt


def _end(keeper: "subprocess.Popen[bytes]") -> None:
    assert keeper.stdin
    keeper.stdin.close()
    while keeper.returncode is None:
        with contextlib.suppress(KeyboardInterrupt):  # A second Ctrl-C must not leave early.
            keeper.wait()


def _hang_of(run: RunFolder) -> str:
    stall = run.meta.open_stall
    return f"the job hung. {explain(stall, run.meta.host_by_rank).message}" if stall else ""


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
