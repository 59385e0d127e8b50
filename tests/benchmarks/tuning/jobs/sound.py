"""A job with nothing to gain. Its anomaly detection draws a trial, but has nearly nothing to slow."""

import random
import time

import torch
from bench import EPOCHS

# The machine is faster in some runs than in others.
PACE = random.SystemRandom().lognormvariate(0, 0.04)


class Sleep(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.1 * PACE)
        return super().forward(inputs)


torch.autograd.set_detect_anomaly(True)
model = Sleep(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(EPOCHS):
    for inputs in torch.utils.data.DataLoader(torch.randn(4000, 4), 4):
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
