"""A plain loop whose samples each take a few milliseconds to come from storage. Sleeps stand for that."""

import time

import torch
from bench import EPOCHS, fixed


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        time.sleep(0.002 + 0.001 * (index % 5))
        return torch.cos(torch.arange(512.0) * index), index % 10


torch.set_num_threads(1)
loader = torch.utils.data.DataLoader(Remote(), 16, shuffle=True, num_workers=fixed("num_workers", 0))
model = torch.nn.Sequential(
    torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 10)
)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(EPOCHS):
    for inputs, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
