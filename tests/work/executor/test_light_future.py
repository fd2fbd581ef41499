"""It leans on the private fields of `Future`, so CI runs these on other versions of Python too."""

import threading
from concurrent.futures import Future, InvalidStateError, TimeoutError, as_completed, wait

import pytest

from reef_azbatch.driver.cpython import LightFuture


@pytest.fixture
def running():
    future = LightFuture()
    future.set_running_or_notify_cancel()
    return future


def test_it_has_every_field_of_a_future():
    assert [name for name in vars(Future()) if not hasattr(LightFuture(), name)] == []


def test_a_result_wakes_every_thread_that_waits(running):
    with pytest.raises(TimeoutError):
        running.result(0)
    results = []
    threads = [threading.Thread(target=lambda: results.append(running.result(60))) for _ in range(3)]
    for thread in threads:
        thread.start()
    running.set_result(7)
    for thread in threads:
        thread.join()

    assert results == [7, 7, 7]
    with pytest.raises(InvalidStateError):
        running.set_result(8)


def test_callbacks_and_waiters_hear_of_a_result(running):
    heard, other = [], Future()
    other.set_result(0)
    running.add_done_callback(heard.append)
    finishing = as_completed([running, other], 60)
    assert next(finishing) is other
    running.set_result(1)

    assert list(finishing) == heard == [running]
    assert wait([running], 0).done == {running}


def test_waiters_hear_of_a_result_at_once_but_a_callback_is_left_to_set_result():
    waited, called_back, done = LightFuture(), LightFuture(), Future()
    done.set_result(0)
    called_back.add_done_callback(print)
    finishing = as_completed([waited, done], 60)
    assert next(finishing) is done

    assert waited.finish_unless_called_back(1)
    assert not called_back.finish_unless_called_back(1)
    assert (list(finishing), called_back.done()) == ([waited], False)
