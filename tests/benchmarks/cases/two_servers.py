"""Two servers are slower than one.

The link carries 94 Mbit/s, and the launch script gives both servers the node rank 0.
"""

import os
from functools import partial

from .jobs import OnAGpu, digits, make_trainer
from .rig import cluster, gain, scaleguard, train


def job(numbered: bool = True, accumulation: int = 1) -> None:
    os.environ["NODE_RANK"] = os.environ.get("RANK", "0") if numbered else "0"
    trainer = make_trainer(OnAGpu(gradient_bytes=2e6, step_ms=100), accumulation)
    trainer.run(digits(32), max_epochs=1, epoch_length=max(30, 6 * accumulation))


if __name__ == "__main__":
    with cluster(2, 94e6) as servers:
        one = train("One server", job, servers[:1])
        two = train("Two servers", partial(job, numbered=False), servers)
        scaleguard("compare", one.run_dir, two.run_dir)
        [steps] = [f.evidence["accumulation"] for f in two.findings if f.rule == "communication-bound"]
        fixed = train(f"The fix: accumulate {steps} steps", partial(job, accumulation=steps), servers)
    print()
    gain("a second server", one, two)
    gain("the fix", two, fixed)
    gain("a second server and the fix", one, fixed)
