"""Keeps moving the job's wall-clock limit ahead. When that stops, Batch ends the job."""

import asyncio
import logging
from typing import NoReturn

from reef_azbatch.cloud.jobs import Jobs
from reef_azbatch.errors import PassingError, ServiceError
from reef_azbatch.units import format_seconds

log = logging.getLogger(__name__)

# Renewing this often leaves nearly the whole lease to ride out an outage with.
RENEWALS_PER_LEASE = 30


def renewal_interval(lease: float) -> float:
    return max(lease / RENEWALS_PER_LEASE, min(0.5, lease / 4))


async def renew_for_ever(jobs: Jobs, lease: float, *, at_once: bool = False) -> NoReturn:
    interval = renewal_interval(lease)
    failing = False
    pause = 0.0 if at_once else interval
    while True:
        await asyncio.sleep(pause)
        try:
            await jobs.extend_lease(lease)
        except ServiceError as error:
            pause = max(min(interval, 5.0), error.retry_after if isinstance(error, PassingError) else 0)
            # A job that has ended is the poller's to report.
            if not failing and not isinstance(error, PassingError) and error.status not in (404, 409):
                log.warning("%s The job ends within %s unless this is mended.", error, format_seconds(lease))
            failing = True
        else:
            failing, pause = False, interval
