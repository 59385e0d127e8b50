"""Where training ends on the last tape of a loop that does not say so."""

import pytest

from scaleguard.measure.core.tape import end_of_training
from scaleguard.records.phases import BACKWARD, OTHER, VALIDATION

pytestmark = pytest.mark.untimed


@pytest.mark.parametrize(
    ("step_s", "pause_s", "counts"), [(0.0003, 0.006, True), (0.0003, 2, False), (3, 2, True), (3, 4, False)]
)
def test_a_last_validation_counts_unless_a_long_pause_comes_first(step_s, pause_s, counts):
    began = step_s + pause_s
    tape = [0.0, BACKWARD, step_s, OTHER, began, VALIDATION, began + 0.1, OTHER, began + 60, OTHER]
    assert tape[end_of_training(tape, None)] == (began + 0.1 if counts else step_s)
