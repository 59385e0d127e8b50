"""All-reduce, parameter servers or BytePS, on a link below its rating?

ResNet-50 at 54 images/s, with a tenth of its 102 MB of gradients on a tenth of a 10 Gbit/s card, which first
delivers 37% of that and then 93%. Transfers take as long as at full size.
"""

from .jobs import OnAGpu, digits, make_trainer
from .rig import cluster, gain, launch, scaleguard, train


def job() -> None:
    model = OnAGpu(gradient_bytes=10.2e6, step_ms=1000 * 32 / 54)
    make_trainer(model).run(digits(32), max_epochs=1, epoch_length=20)


if __name__ == "__main__":
    one = train("One worker", job, 1)
    measured = []
    for title, rate in (("The link as found", 370e6), ("The fix: the link at its rating", 930e6)):
        with cluster(2, rate) as workers:
            links = f"{one.run_dir}/probe-{rate / 1e6:.0f}.json"
            launch(title, lambda links=links: scaleguard("probe", "--output", links), workers)
            scaleguard("forecast", one.run_dir, "--ranks", 2, "--probe", links, "--servers", 1)
            measured.append(train("Two workers on it, with all-reduce", job, workers))
    print()
    gain("a second worker", one, measured[0])
    gain("the fix", *measured)
