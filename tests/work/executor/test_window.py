import pytest

from reef_azbatch.protocol.contract import MAX_TICKETS
from reef_azbatch.work.executor.window import PipelineWindow


@pytest.mark.parametrize("round_trip", [0.0005, 0.02, 0.15])
def test_short_calls_fill_the_window_however_far_the_node_is(round_trip):
    pace = PipelineWindow()
    for _ in range(15):
        # The first result of each window comes by itself, and has waited for the link.
        rest = pace.size - 1
        pace.note(1, round_trip, round_trip)
        pace.note(rest, rest * 20e-6, round_trip)
    assert pace.size == MAX_TICKETS


@pytest.mark.parametrize(
    ("seconds", "round_trip", "window"), [(0.02, 0.0005, 4), (0.1, 0.0005, 2), (0.1, 0.02, 2), (5, 60, 2)]
)
def test_one_longer_call_after_many_short_ones_closes_the_window(seconds, round_trip, window):
    pace = PipelineWindow()
    pace.note(5000, 0.1, round_trip)
    assert pace.size == MAX_TICKETS
    pace.note(1, seconds, round_trip)
    assert pace.size == window


def test_one_short_call_does_not_open_the_window_wide():
    pace = PipelineWindow()
    pace.note(1, 0.001, 0.0005)
    assert pace.size <= 4
