"""Whether a loader's workers are ahead, read from real loaders."""

import queue
import time
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from scaleguard.measure.checks.prefetching import Prefetching
from tests.support.ranks import run_ranks
from tests.support.tapes import new_rank


def share_ahead(rank, workers, prefetch_factor, worker_s, step_s):
    def collate(samples):
        time.sleep(worker_s)
        return samples

    iterator = iter(
        DataLoader(range(12), num_workers=workers, prefetch_factor=prefetch_factor, collate_fn=collate)
    )
    prefetching = Prefetching(new_rank(), lambda: iterator)
    for _ in iterator:
        prefetching.step_begins(None)
        time.sleep(step_s)
    return prefetching.counters()["workers_ahead"]


@pytest.mark.parametrize(("workers", "prefetch_factor"), [(1, 2), (3, 2)])
def test_quick_workers_are_ahead_and_slow_ones_are_not(workers, prefetch_factor):
    assert run_ranks(share_ahead, 1, workers, prefetch_factor, 0, 0.04)[0] > 0.7
    assert run_ranks(share_ahead, 1, workers, prefetch_factor, 0.04, 0)[0] < 0.5


@pytest.mark.parametrize(("unpinned", "pinned", "share"), [(2, 0, 1), (0, 3, 1), (0, 1, 0)])
def test_batches_count_on_both_sides_of_the_pinning_thread(unpinned, pinned, share):
    """Pinning needs an accelerator, so the iterator is a stand-in."""
    before, after = queue.Queue(), queue.Queue()
    before.queue.extend(range(unpinned))
    after.queue.extend(range(pinned))
    iterator = SimpleNamespace(_tasks_outstanding=4, _worker_result_queue=before, _data_queue=after)
    prefetching = Prefetching(new_rank(), lambda: iterator)
    prefetching.step_begins(None)
    assert prefetching.counters()["workers_ahead"] == share


@pytest.mark.parametrize("iterator", [None, lambda: None, lambda: iter([1]), lambda: 1 / 0])
def test_an_iterator_of_another_kind_tells_nothing(iterator):
    prefetching = Prefetching(new_rank(), iterator)
    prefetching.step_begins(None)
    assert prefetching.counters()["workers_ahead"] is None
