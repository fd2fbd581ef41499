"""Tells the user why containers have not come, on behalf of interfaces that read the events themselves."""

import logging

from reef_azbatch.driver.events import Waiting
from reef_azbatch.units import counted

log = logging.getLogger(__name__)


def describe(event: Waiting) -> str:
    return f"Waiting for {counted(event.count, 'container')}. {event.message}"


def tell(event: Waiting) -> None:
    """Log it as a warning, which Python shows even in a program that has not set up logging.

    Call it for each event: the core sends none for a short wait, and one for each reason of a long one.
    """
    log.warning("%s", describe(event))
