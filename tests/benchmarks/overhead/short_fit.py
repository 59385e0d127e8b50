"""The work of ScaleGuard's threads in the first three seconds of a healthy fit."""

import statistics
import tempfile
import time

import torch
from ignite.engine import Events, create_supervised_trainer

from scaleguard.integrations.ignite import ScaleGuardHandler

FITS, STEPS, STEP_S = 7, 300, 0.01


class Network(torch.nn.Linear):
    def forward(self, x):
        time.sleep(STEP_S)
        return super().forward(x)


def other_threads_s():
    return time.process_time() - time.thread_time()


def background_s(folder):
    model = Network(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = create_supervised_trainer(model, optimizer, torch.nn.functional.mse_loss)
    ScaleGuardHandler(output_dir=folder, summary=False).attach(engine)
    used = [other_threads_s()]
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=STEPS), lambda: used.append(other_threads_s()))
    engine.run([tuple(torch.rand(2, 2, 4)) for _ in range(STEPS)])
    return used[1] - used[0]


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        used_s = statistics.median(background_s(folder) for _ in range(FITS))
    print(f"{STEPS} steps of {1000 * STEP_S:.0f} ms: {1000 * used_s:.0f} ms of a core in the background")
