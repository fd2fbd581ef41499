"""Service trouble that has been ordered, and the count of what has struck."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass

from reef_azbatch.emulator.common.errors import ServiceError

_REQUEST_FAULTS = ("outage", "throttle", "fail", "reset_connections", "lose_replies")


@dataclass(eq=False)
class Fault:
    kind: str  # The name of the control method that ordered it.
    target: str | None  # An operation, a service or a task id. None is all of them.
    rate: float
    remaining: float
    until: float
    dice: random.Random
    error: ServiceError | None


class Faults:
    def __init__(self) -> None:
        self._armed: list[Fault] = []
        self.fired: Counter[str] = Counter()

    def arm(
        self,
        kind: str,
        target: str | None = None,
        *,
        error: ServiceError | None = None,
        rate: float = 1.0,
        count: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"rate is a share of the calls, from 0 to 1, so it cannot be {rate}.")
        for name, value in (("count", count), ("seconds", seconds)):
            if value is not None and value < 0:
                raise ValueError(f"{name} cannot be negative.")
        until = math.inf if seconds is None else time.monotonic() + seconds
        remaining = math.inf if count is None else count
        self._armed.append(Fault(kind, target, rate, remaining, until, random.Random(seed), error))

    def clear(self) -> None:
        self._armed.clear()

    def for_request(self, service: str, operation: str) -> Fault | None:
        return self._draw(_REQUEST_FAULTS, (service, operation))

    def for_task_add(self) -> ServiceError | None:
        fault = self._draw(("fail_task_adds",), ())
        return fault.error if fault else None

    def hides(self, task_id: str) -> bool:
        return self._draw(("hide_from_listings",), (task_id.lower(),)) is not None

    def _draw(self, kinds: tuple[str, ...], targets: tuple[str, ...]) -> Fault | None:
        if not self._armed:
            return None
        moment = time.monotonic()
        self._armed = [fault for fault in self._armed if fault.remaining > 0 and moment < fault.until]
        for fault in self._armed:
            if fault.kind in kinds and fault.target in (None, *targets) and fault.dice.random() < fault.rate:
                fault.remaining -= 1
                self.fired[fault.kind] += 1
                return fault
        return None
