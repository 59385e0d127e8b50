"""A short test of a rank's device: matrix products, for a fixed time."""

import time

import torch

from .channel import Transport

# Long enough to span several of the scheduler's slices and a cgroup's period, and for a GPU to clock up.
TEST_S = {"cpu": 0.1, "cuda": 1.0}
SIDE = {"cpu": 256, "cuda": 4096}


def measure_gflops(transport: Transport) -> float:
    """The speed of matrix products. On a CPU it uses one thread, so that all ranks are comparable."""
    kind = transport.device.type
    dtype = torch.float16 if kind == "cuda" else torch.float32
    # A generator of our own leaves the caller's random numbers alone.
    matrix = torch.rand(SIDE[kind], SIDE[kind], generator=torch.Generator(), device="cpu")
    matrix = matrix.to(transport.device, dtype)
    product, threads = torch.empty_like(matrix), torch.get_num_threads()

    def multiply() -> None:
        torch.mm(matrix, matrix, out=product)
        transport.finish()

    torch.set_num_threads(1)
    try:
        multiply()
        products, started = 0, time.perf_counter()
        while (took_s := time.perf_counter() - started) < TEST_S[kind]:
            multiply()
            products += 1
    finally:
        torch.set_num_threads(threads)
    return round(2 * SIDE[kind] ** 3 * products / took_s / 1e9, 1)
