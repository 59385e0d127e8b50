import pytest

from tests.support.simulated import Job

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("buckets", "overlap_ms", "exposed_ms"),
    [((10_000_000,), 0.0, 80), ((5_000_000, 5_000_000), 30.0, 50), ((1_000_000, 9_000_000), 350.0, 72)],
    ids=["one bucket", "a link that is busy throughout", "a link that idles between buckets"],
)
def test_a_gigabit_link_reads_as_one(buckets, overlap_ms, exposed_ms):
    job = Job(2, comm_ms=exposed_ms, gradient_bytes=sum(buckets))
    job.counters(bucket_bytes=buckets, overlap_ms=overlap_ms)
    assert job.report().bandwidth_bits_per_s == pytest.approx(1e9, rel=0.02)
