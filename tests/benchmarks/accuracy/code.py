"""Jobs in which one function is at fault, and those in which a machine is."""

from dataclasses import replace

from tests.benchmarks.accuracy.cases import Case, changed
from tests.support.guilty import BLOCKING, COMPUTING, Guilty
from tests.support.jobs import Delay

# By the place in a user's program: the delay's name for it, and the phase that it lies in.
PLACES = {
    "forward": ("forward", "forward"),
    "the loss": ("loss", "forward"),
    "a gradient hook": ("hook", "backward"),
    "a callback": ("callbacks", "callbacks"),
    "collate": ("data", "data"),
}


def guilty(name, job, delay, rule, phase):
    faulty = replace(job, delays=(delay,))
    function = delay.action.name
    return Case(f"{function} in {name}", faulty, rule, delay.ranks or (), phase, job, code=function)


def guilty_functions(draw):
    for name, (place, phase) in PLACES.items():
        for function in (*draw.sample(COMPUTING, 2), draw.choice(BLOCKING)):
            job = draw.job((2, 3), steps=36)
            delay = Delay(place, ranks=draw.rank(job), action=Guilty(function, draw.ms()))
            yield guilty(name, job, delay, "straggler", phase)
    for function in (draw.choice(COMPUTING), draw.choice(BLOCKING)):
        for name, place, rule in (
            ("a callback", "callbacks", "slow-callback"),
            ("collate", "data", "input-bound"),
        ):
            delay = Delay(place, action=Guilty(function, 40))
            yield guilty(f"{name}, on all ranks", draw.job((1,)), delay, rule, place)
        delay = Delay("data", action=Guilty(function, 140))
        yield guilty("a worker", draw.job((1,), workers=1), delay, "input-bound", "data")
        yield guilty(
            "one rank's worker", draw.job((2,), workers=1), replace(delay, ranks=(1,)), "straggler", "data"
        )
        delay = Delay("forward", start=25, action=Guilty(function, 90))
        yield guilty("forward, from halfway", draw.job((1,), steps=50), delay, "slowdown", "forward")


def slow_machines(draw):
    for factor in (1.6, 2, 3):
        job = draw.job()
        rank = draw.rank(job)
        delays = tuple(
            Delay(p, (factor - 1) * ms, rank)
            for p, ms in (("forward", job.forward_ms), ("backward", job.backward_ms))
        )
        yield changed(
            f"a machine {factor} times as slow",
            job,
            {"delays": delays},
            "straggler",
            "backward",
            rank,
            code=None,
        )
