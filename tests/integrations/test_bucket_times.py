"""A single process records when backward completes each bucket, which decides how much a forecast hides."""

import pytest

from scaleguard.storage.reader import RunFolder
from tests.benchmarks.layered_jobs import Shape, train
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(("layer_ms", "early"), [((50.0, 0.0), True), ((0.0, 50.0), False)])
def test_the_first_bucket_is_timed(tmp_path, layer_ms, early):
    run_ranks(train, 1, Shape("two", (8, 512, 1024), layer_ms), 2, str(tmp_path))
    counters = RunFolder(tmp_path).meta.counters[0]
    assert counters.bucket_bytes == (4 * 513 * 1024, 4 * 9 * 512)
    assert (counters.bucket_ready[0] < 0.5) == early
