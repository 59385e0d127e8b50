"""A hang is explained before the process group's own timeout ends the job, and wherever the host stands."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support.automatic import switch_on
from tests.support.jobs import hang_in
from tests.support.ranks import Ranks
from tests.support.tiny import Net, fit, ones

TIMEOUT_S = 8


def compiles():
    exec("import time; time.sleep(600)", {"__name__": "torch._inductor.compile_fx"})


def keeps_fetching():
    for _ in DataLoader(range(10**6)):
        time.sleep(0.01)


def keeps_a_peer_waiting(rank, folder, culprit, action, when):
    def wait():
        action() if rank == culprit else dist.barrier()

    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT_S))
    switch_on(folder)
    steps = iter(range(10))
    if when == "before":
        wait()
    fit("plain", ones(), folder, after_step=lambda _: next(steps) == 7 and wait())


@pytest.mark.parametrize(
    ("culprit", "action", "when"),
    [(1, compiles, "during"), (0, keeps_fetching, "during"), (1, compiles, "before")],
)
def test_it_speaks_before_a_timeout_far_below_hang_timeout(culprit, action, when, tmp_path):
    with Ranks(keeps_a_peer_waiting, 2, tmp_path, culprit, action, when, group=False) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert hang["ranks"] == [culprit] and hang["evidence"]["idle_s"] < TIMEOUT_S
    assert f"timeout will end the job after {TIMEOUT_S} s" in hang["message"]


def read_the_result(work):
    """A host that waits for its GPU spins, in no frame of torch.distributed."""
    while not work.is_completed():
        sum(range(10_000))


def hangs_after_training(rank, folder, way):
    switch_on(folder, hang_timeout=1)
    model = torch.nn.parallel.DistributedDataParallel(Net())
    fit("plain", DataLoader(torch.randn(40, 8) + rank, 4), folder if way == "watch" else None, net=model)
    read_the_result(dist.all_reduce(torch.ones(1), async_op=True)) if rank == 0 else time.sleep(600)


@pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"), reason="no flight recorder on gloo"
)
@pytest.mark.parametrize("way", ["watch", "found"])
def test_a_host_that_spins_on_an_unfinished_collective_after_training_is_waiting(way, tmp_path):
    with Ranks(hangs_after_training, 2, tmp_path, way) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["ranks"], hang["evidence"]["waiting"]) == ([1], [0])
    assert "Rank 0 waits in all_reduce" in hang["message"]


def compiling_in_stacks(rank):
    import threading

    from scaleguard.measure.stacks.frames import frames_of, is_compiling

    def look(stage):
        seen.setdefault(stage, is_compiling(frames_of(threading.get_ident())))

    @torch.library.custom_op("test::look", mutates_args=())
    def looks(x: torch.Tensor) -> torch.Tensor:
        look(f"run {len(seen)}")
        return x.clone()

    def backend(graph, inputs):
        from torch._dynamo.backends.common import aot_autograd

        def compiler(stage):
            return lambda part, _: look(stage) or part.forward

        return aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))(graph, inputs)

    seen = {}
    looks.register_fake(torch.empty_like)
    looks.register_autograd(lambda _, gradient: looks(gradient))
    torch.compile(lambda x: looks(x).sum(), backend=backend)(torch.ones(2, requires_grad=True)).backward()
    return list(seen.items())


def test_running_compiled_code_is_not_compiling():
    with Ranks(compiling_in_stacks, 1) as ranks:
        assert ranks.results() == [
            [("forward", True), ("run 1", False), ("backward", True), ("run 3", False)]
        ]


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("torch._inductor.output_code", "__call__"),
        ("torch._inductor.compile_fx", "run"),
        ("torch._inductor.runtime.triton_heuristics", "run"),
        ("triton.runtime.jit", "run"),
    ],
)
def test_inductors_and_tritons_launchers_are_not_compiling(module, function):
    from scaleguard.measure.stacks.frames import is_compiling

    exec(f"import sys\ndef {function}(): return sys._getframe()", names := {"__name__": module})
    assert not is_compiling([names[function]()])


def waits_in_a_patient_group(rank, folder):
    def wait():
        time.sleep(TIMEOUT_S * (rank == 0))
        dist.recv(torch.ones(1), 0, patient) if rank else dist.send(torch.ones(1), 1, patient)

    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT_S))
    patient, steps = dist.new_group(timeout=timedelta(hours=1)), iter(range(10))
    report = fit("plain", ones(), folder, after_step=lambda _: next(steps) == 7 and wait())[1].report
    return report and [finding.rule for finding in report.findings]


def test_a_wait_goes_by_its_own_groups_timeout(tmp_path):
    with Ranks(waits_in_a_patient_group, 2, tmp_path, group=False) as ranks:
        assert "hang" not in ranks.results()[0]
