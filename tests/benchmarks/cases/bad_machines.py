"""The same job is fast or slow, depending on the machines it gets.

Of five hosts, node3 has a slow device and node4 a slow link. Either leaves every rank looking busy.
"""

import socket

from .jobs import OnAGpu, digits, make_trainer
from .rig import cluster, gain, launch, scaleguard, train


def job() -> None:
    step_ms = 400 if socket.gethostname() == "node3" else 100
    make_trainer(OnAGpu(gradient_bytes=1e6, step_ms=step_ms)).run(digits(16), max_epochs=1, epoch_length=25)


if __name__ == "__main__":
    with cluster(5, dict.fromkeys(range(4), 2e9) | {4: 40e6}) as hosts:
        slow_device = train("A draw with node3", job, [*hosts[:2], hosts[3]])
        slow_link = train("A draw with node4", job, [*hosts[:2], hosts[4]])
        launch("The probe on the same hosts", lambda: scaleguard("probe"), [*hosts[:2], hosts[4]])
        good = train("The fix: exclude both", job, hosts[:3])
    print()
    gain("excluding node3", slow_device, good)
    gain("excluding node4", slow_link, good)
