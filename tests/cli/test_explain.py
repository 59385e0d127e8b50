import pytest
from click.testing import CliRunner

from scaleguard import ScaleGuardError
from scaleguard.cli import app
from scaleguard.diagnose.catalogue import built_in_rules

pytestmark = pytest.mark.untimed


def explain(*arguments):
    return CliRunner().invoke(app, ["explain", *arguments], catch_exceptions=False).stdout


def test_lists_every_rule():
    assert [line.split()[0] for line in explain().splitlines() if line[0] != " "] == list(built_in_rules())
    assert max(map(len, explain().splitlines())) <= 120


@pytest.mark.parametrize("name", built_in_rules())
def test_page_of_each_rule(name):
    page = explain(name)
    assert all(
        text in page for text in (name, "What it detects", "Why it matters", "Fix", "Known false alarms")
    )


def test_gpu_rules_say_that_they_have_not_met_hardware():
    assert "Not yet seen on hardware" in explain("gpu-throttled")
    assert "Not yet seen on hardware" not in explain("straggler")


def test_misspelt_rule():
    with pytest.raises(ScaleGuardError, match="did you mean 'input-bound'"):
        explain("input_bound")
