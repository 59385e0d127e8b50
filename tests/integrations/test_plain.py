"""`scaleguard.watch` around a loop of one's own. The tests of phases and rules run such loops too."""

import time

import pytest
import torch

import scaleguard
from tests.support.leftovers import leftovers
from tests.support.tiny import Net, ones


@pytest.fixture
def options(tmp_path):
    return {"output_dir": tmp_path, "sinks": [], "summary": False, "warmup_steps": 0}


def train(net, batches):
    for batch in batches:
        net(batch).mean().backward()


def test_steps_stands_in_for_the_loader(options):
    with scaleguard.watch(net := Net(), **options) as guard:
        steps = guard.steps(loader := ones(6))
        assert len(steps) == 6 and all(a is b for a, b in zip(steps, loader, strict=True))
        train(net, steps)
    assert guard.report.steps == 12 and guard.report.work.batch_size == 4 and leftovers() == []


def test_the_model_is_found_and_a_break_ends_the_epoch(options):
    net = Net()
    with scaleguard.watch(**options) as guard:
        for _ in range(3):
            for at, batch in enumerate(guard.steps(iter(ones(10)))):
                train(net, [batch])
                if at == 3:
                    break
    assert guard.report.steps == 12 and guard.report.ranks[0].phases_ms["forward"] > 0


def test_batches_inside_a_phase_are_no_steps(options):
    with scaleguard.watch(net := Net(), **options) as guard:
        for _ in range(2):
            train(net, guard.steps(ones(5)))
            with guard.phase("validation"), torch.no_grad():
                for batch in guard.steps(ones(5)):
                    net(batch)
                    time.sleep(0.01)
    phases = guard.report.ranks[0].phases_ms
    assert guard.report.steps == 10 and phases["validation"] >= 10 > phases["forward"]


def test_an_exception_comes_through_and_the_run_is_not_healthy(options):
    with pytest.raises(KeyError), scaleguard.watch(net := Net(), **options) as guard:
        train(net, guard.steps(ones(20)))
        raise KeyError
    assert guard.report.steps == 20 and not guard.report.healthy and leftovers() == []


def test_mistakes_are_named(options, caplog):
    with pytest.raises(scaleguard.ScaleGuardError, match=r"needs a torch\.nn\.Module"):
        scaleguard.watch("model")
    with pytest.raises(scaleguard.ScaleGuardError, match="only inside `with"):
        scaleguard.watch(**options).steps(ones())
    with scaleguard.watch(net := Net(), **options):
        train(net, ones())
    assert "saw no step" in caplog.text
    with scaleguard.watch(net, **options) as guard:
        train(net, guard.steps(ones()))
        with guard.phase("valdation"):
            pass
    assert "the phase is 'validation'" in caplog.text


def test_switched_off_it_only_passes_the_batches_on(options, monkeypatch, tmp_path):
    monkeypatch.setenv("SCALEGUARD", "0")
    with scaleguard.watch(**options) as guard, guard.phase("validation"):
        assert list(guard.steps(range(3))) == [0, 1, 2]
    assert guard.report is None and not list(tmp_path.iterdir())
