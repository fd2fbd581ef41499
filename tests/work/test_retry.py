import random

import pytest

from reef_azbatch import Cause, EndReason
from reef_azbatch.core.notices import Exit
from reef_azbatch.work.retry import Blame, Failures, RetryPolicy, blame_for


@pytest.mark.parametrize(
    ("ending", "blame"),
    [
        (Exit(1), Blame.WORK),
        (Exit(-9, "SIGKILL", reason=EndReason.OUT_OF_MEMORY), Blame.WORK),
        (Exit(-15, "SIGTERM", reason=EndReason.TIME_LIMIT), Blame.WORK),
        (Exit(-15, "SIGTERM", reason=EndReason.STOPPED), Blame.NONE),
        (Cause.PREEMPTED, Blame.NONE),
        (Cause.JOB_ENDED, Blame.NONE),
        (Cause.DRIVER_STALLED, Blame.NONE),
        (Cause.NODE_LOST, Blame.UNCLEAR),
        (Cause.UNREACHABLE, Blame.UNCLEAR),
        (Cause.SHIM_DIED, Blame.UNCLEAR),
    ],
)
def test_an_ending_is_held_against_the_work_unless_its_node_was_being_evicted(ending, blame):
    assert blame_for(ending, evicted=False) is blame
    assert blame_for(ending, evicted=True) is Blame.NONE


@pytest.mark.parametrize("seed", range(50))
def test_work_ends_at_the_first_limit_that_it_passes_however_many_evictions_come_between(seed):
    chance = random.Random(seed)
    policy, failures, history = RetryPolicy(chance.randint(0, 3)), Failures(), []
    while policy.allows(failures):
        history.append(chance.choice([*Blame, Blame.NONE]))
        failures = failures.after(history[-1])

    over = history.count(Blame.WORK) - policy.retries, history.count(Blame.UNCLEAR) - policy.unclear_losses
    assert max(over) == 1 > min(over)
    assert history[-1] is not Blame.NONE
