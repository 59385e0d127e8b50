"""`scaleguard selftest` on this machine's own devices."""

import json
import os
import subprocess
import sys

import pytest

BROKEN = """
import sys
if "-m" in sys.orig_argv and "scaleguard.selftest.checks" in sys.orig_argv:
    import torch.distributed
    if sys.orig_argv[-3] == "0":
        torch.distributed.init_process_group = lambda *_, **__: sys.exit("the network is down")
    from scaleguard.measure.core import rows
    whole = rows._by_phase
    rows._by_phase = lambda sums, flags: whole([sums[0] / 9, sums[1], sums[3], sums[2], *sums[4:]], flags)
"""


def selftest(folder, *flags, **variables):
    command = [sys.executable, "-m", "scaleguard", "selftest", *flags]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=170
    )


@pytest.mark.serial
def test_it_passes_whatever_the_users_own_settings_and_leaves_nothing(tmp_path):
    done = selftest(tmp_path, "--json", SCALEGUARD="0", SCALEGUARD_IGNORE="straggler")
    result = json.loads(done.stdout)
    assert [check for check in result["checks"] if not check["passed"]] == []
    assert (done.returncode, result["passed"]) == (0, True) and len(result["checks"]) >= 10
    assert not list(tmp_path.iterdir())


@pytest.mark.untimed
def test_it_fails_when_the_measuring_is_broken_or_a_rank_dies(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN)
    done = selftest(tmp_path, PYTHONPATH=str(tmp_path))
    failed = [" ".join(line.split()) for line in done.stdout.splitlines() if line.startswith("FAILED")]
    for name in ("time in forward", "time in backward", "a slow loader", "the job runs"):
        assert any(line.startswith(f"FAILED {name}") for line in failed), done.stdout
    assert (
        done.returncode == 1
        and "checks failed" in done.stdout
        and "network is down" in " ".join(done.stdout.split())
    )
