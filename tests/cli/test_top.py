"""`scaleguard top`, in a real terminal of 80 columns, whose screen pyte keeps."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import click
import pyte
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from scaleguard.cli import app
from scaleguard.present.top import frame
from scaleguard.storage.presence import Presence
from scaleguard.storage.writer import RunWriter, new_folder
from tests.support.simulated import Job
from tests.support.updates import LONG_HOST, hung, with_everything

WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, rich=None); from scaleguard.cli import main; main()"
)


class Terminal:
    def __init__(self, path):
        self.keys, self.device = os.openpty()
        self.screen, self.raw = pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(80, 24)
        self.settings = termios.tcgetattr(self.device)
        variables = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = subprocess.Popen(
            [sys.executable, "-c", WITHOUT_TORCH, "top", path], env=variables, **streams
        )

    def resize(self, columns, lines):
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        self.screen.resize(lines, columns)

    def shows(self, *texts):
        deadline = time.monotonic() + 30
        while not all(text in " ".join(" ".join(self.screen.display).split()) for text in texts):
            assert time.monotonic() < deadline, "\n".join(self.screen.display)
            self._read(0.1)

    def is_left_as_it_was(self):
        while self._read(0.05) or self.process.poll() is None:
            pass
        is_back = (
            self.raw.rfind(b"\x1b[?1049l") > self.raw.rfind(b"\x1b[?1049h") and not self.screen.cursor.hidden
        )
        return is_back and termios.tcgetattr(self.device) == self.settings and b"Traceback" not in self.raw

    def _read(self, wait_s):
        data = os.read(self.keys, 65_536) if select.select([self.keys], [], [], wait_s)[0] else b""
        self.raw += data
        self._stream.feed(data)
        return data


@contextlib.contextmanager
def terminal(path):
    one = Terminal(path)
    try:
        yield one
    finally:
        one.process.kill()
        one.process.wait()
        os.close(one.keys)
        os.close(one.device)


class LiveRun:
    """A run folder that grows, and whose lock this process holds."""

    def __init__(self, job, folder, name):
        self.meta, self.blocks = replace(job.meta, state="running", heard_at=time.time()), job.blocks(100)
        self.writer = RunWriter(new_folder(folder, name), 2**28)
        self.presence = Presence(self.writer.folder)
        self.writer.write_meta(self.meta)
        self.go_on()

    def go_on(self):
        self.writer.append(next(self.blocks))


def test_it_follows_a_job_through_a_fault_a_kill_and_the_next_attempt(tmp_path):
    job = Job(64, 200, ranks_per_host=8).add("backward", 50, [13], slice(100, None))
    run = LiveRun(job.facts(range(8, 16), host="evil\x1b[2Jhost"), tmp_path, "20250101-000000")
    with terminal(tmp_path) as top:
        top.shows(": running", "Healthy", "100 steps", "56-63 node7", "Press q")
        run.go_on()
        top.shows("[critical] straggler on rank 13, in backward", "Lately:", r"13 evil\x1b[2Jhost")
        [row] = [line for line in top.screen.display if line.startswith("13 ")]
        assert "*" in row and top.screen.buffer[top.screen.display.index(row)][row.index("*")].fg == "red"
        run.presence.let_go()
        top.shows(": failed", "job-died", "Waiting for another attempt")
        top.resize(60, 16)
        run = LiveRun(Job(2, 100), tmp_path, "20250101-000100")
        top.shows("000100): running", "2 ranks")
        run.writer.write_meta(replace(run.meta, state="finished"))
        run.presence.close(has_ending=True)
        assert top.is_left_as_it_was() and top.process.returncode == 0
        top.shows("finished")


@pytest.mark.parametrize(("how", "status"), [(b"q", 0), (signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_it_leaves_the_terminal_as_it_was(how, status, tmp_path):
    run = LiveRun(Job(2, 100), tmp_path, "20250101-000000")
    with terminal(run.writer.folder) as top:
        top.shows("Press q")
        os.write(top.keys, how) if how == b"q" else top.process.send_signal(how)
        assert top.is_left_as_it_was() and top.process.returncode == status
    run.presence.let_go()


@pytest.mark.parametrize("world_size", [1, 8, 1024])
@pytest.mark.parametrize(("width", "height"), [(80, 23), (120, 50)])
def test_a_frame_fits_the_screen(world_size, width, height):
    job = Job(world_size, 60, ranks_per_host=8).add("forward", 6000, [0]).add("validation", 900)
    job.add("checkpoint", 1200).facts([0], host=LONG_HOST)
    report = replace(job.report(), findings=with_everything().report.findings[1:] * 3 + job.report().findings)
    report = replace(report, findings=[replace(finding, explained_by=None) for finding in report.findings])
    lines = list(map(click.unstyle, frame(job.run(), report, 0, width, height)))
    assert len(lines) <= height and max(map(len, lines)) <= width
    assert any(line.startswith("0 ") and "6,0" in line for line in lines)


def test_without_a_terminal_it_prints_one_plain_frame_with_the_time_of_a_hang(tmp_path):
    hung().set(began_at=time.time() - 603, heard_at=time.time()).write(tmp_path)
    text = CliRunner().invoke(app, ["top", str(tmp_path)], catch_exceptions=False).stdout
    assert "hung, no step for 10 min" in text and "stuck in its own loader" in text and "\x1b" not in text
