"""Events that go to a function, and fleets that drive themselves with one."""

import asyncio
import queue
import threading

import pytest
from driving import PATIENCE, until

from reef_azbatch import Allocated, BadInput, CrashLoop, Exited, Fleet, Released, TimerFired


def test_a_subscription_gets_its_own_events_in_order_and_the_manager_none_of_them(start):
    driver, seen = start(), []

    def on_event(event):
        seen.append(type(event).__name__)
        if isinstance(event, Allocated):
            event.container.launch(["true"])
        elif isinstance(event, Exited):
            event.container.release()
        elif isinstance(event, Released):
            driver.set_timer(0, subscription=subscription)

    subscription = driver.subscribe(on_event)
    driver.request(1, subscription=subscription)
    other = driver.container()

    until(lambda: "TimerFired" in seen)
    until(lambda: "reef-azbatch-events" not in [thread.name for thread in threading.enumerate()])
    driver.finish()
    assert [name for name in seen if name != "Waiting"] == [
        "Allocated",
        "Started",
        "Exited",
        "Released",
        "TimerFired",
    ]
    assert {event.container for event in driver.seen if hasattr(event, "container")} == {other}
    with pytest.raises(BadInput, match="this manager's"):
        start().request(1, subscription=subscription)


def test_an_error_in_the_function_is_passed_on_and_later_events_still_come(start):
    driver, errors = start(), queue.SimpleQueue()
    subscription = driver.subscribe(lambda event: 1 / event.tag, errors.put)
    for tag in (0, None):
        subscription.promise().post(TimerFired(tag))

    assert [type(errors.get(timeout=PATIENCE)) for _ in range(2)] == [ZeroDivisionError, TypeError]


def test_a_fleet_drives_itself_on_the_running_loop_and_reports_its_failure(start):
    driver, threads = start(), set()

    def launch(container):
        threads.add(threading.current_thread())
        return container.launch(["false"])

    async def main():
        failure, exits = asyncio.Future(), []

        async def on_event(event):
            exits.extend([event] if isinstance(event, Exited) else [])

        fleet = Fleet(
            driver, 1, start=launch, max_failures=2, on_event=on_event, on_failure=failure.set_result
        )
        return await asyncio.wait_for(failure, PATIENCE), len(exits), fleet.size

    error, exits, size = asyncio.run(main())

    assert (type(error), exits, size, threads) == (CrashLoop, 2, 0, {threading.current_thread()})
