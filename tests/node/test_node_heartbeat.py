import itertools
import random

import pytest

from reef_azbatch.node.connection import until_next_beat


@pytest.mark.parametrize("interval", [0.2, 1.0, 15.0])
def test_beats_of_many_shims_share_ticks_and_are_never_late(interval):
    chance = random.Random(1)
    times = [1.8e9 + chance.uniform(0, interval) for _ in range(5000)]

    waits = [until_next_beat(interval, time) for time in times]

    assert all(0.98 * interval < wait <= interval for wait in waits)
    beats = sorted(time + wait for time, wait in zip(times, waits, strict=True))
    pauses = [later - earlier for earlier, later in itertools.pairwise(beats) if later - earlier > 1e-5]
    assert 90 <= len(pauses) <= 100
