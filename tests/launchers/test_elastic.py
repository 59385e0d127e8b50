"""Two real torchrun agents, which count their restarts differently."""

from pathlib import Path

import pytest
import torch.distributed as dist

from scaleguard import read_report
from tests.launchers.launching import on_machines, runs_under, torchrun
from tests.support.ranks import free_port

JOB = Path(__file__).with_name("elastic_job.py")


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="the job cannot clear this torch's store")
def test_the_attempt_after_a_kill_is_heard_in_full_and_has_no_hang(tmp_path):
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "--local-addr=localhost"
    arguments = *meeting, "--nnodes=2", "--max-restarts=1", JOB, tmp_path, 0
    _, outputs = on_machines(torchrun, [{}, {}], tmp_path, [arguments] * 2)
    assert {path.name for path in tmp_path.glob("restarts-*")} == {"restarts-0", "restarts-1"}
    assert "[hang]" not in "".join(outputs) and "missing-ranks" not in "".join(outputs)
    killed, restarted = map(read_report, runs_under(tmp_path))
    assert [rank.steps for rank in restarted.ranks] == [20, 20]
    assert (killed.findings[0].rule, killed.findings[0].ranks) == ("job-died", [0])
