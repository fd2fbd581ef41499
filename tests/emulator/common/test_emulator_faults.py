import dataclasses
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from azure.core.exceptions import AzureError, HttpResponseError
from emulator_support import Cloud, is_alive, refusal, shell, until

from reef_azbatch.emulator.control import Control
from reef_azbatch.emulator.launcher import EmulatorError


def answers(cloud: Cloud) -> bool:
    try:
        return bool(cloud.batch.get_job("job"))
    except AzureError:
        return False


def test_throttling_hits_one_operation_so_many_times(ready: Cloud) -> None:
    before = ready.faults_fired().get("throttle", 0)
    ready.throttle("get_job", count=1, retry_after=3)
    ready.batch.get_pool("pool")

    with pytest.raises(HttpResponseError) as caught:
        ready.batch.get_job("job")

    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (429, "3")
    assert answers(ready)
    assert ready.faults_fired()["throttle"] == before + 1


def test_failure_can_be_aimed_at_one_service(ready: Cloud) -> None:
    ready.fail("blob", status=503)

    assert refusal(lambda: ready.storage.create_container("files")) == (503, "ServerBusy")
    assert answers(ready)


def test_same_seed_hits_the_same_calls(ready: Cloud) -> None:
    def pattern() -> list[bool]:
        ready.clear_faults()
        ready.fail(rate=0.5, seed=1)
        return [answers(ready) for _ in range(12)]

    first = pattern()

    assert set(first) == {True, False}
    assert pattern() == first


def test_reset_comes_before_the_effect_and_a_lost_reply_after(cloud: Cloud) -> None:
    cloud.reset_connections("create_job", count=1)
    cloud.lose_replies("create_job", count=1)

    # urllib3 swallows a reset that comes while it sends the body, and then finds the connection closed.
    with pytest.raises(AzureError, match=r"reset|closed connection without response"):
        cloud.add_job("reset")
    with pytest.raises(AzureError, match="reset"):
        cloud.add_job("lost")

    assert [job["id"] for job in cloud.jobs()] == ["lost"]


def test_outage_ends_by_itself(ready: Cloud) -> None:
    ready.outage(0.5)

    assert not answers(ready)
    assert until(lambda: answers(ready))


def test_bulk_add_fails_in_part_and_a_listing_misses_a_task(ready: Cloud) -> None:
    ready.fail_task_adds(count=1)
    ready.hide_from_listings("b", count=1)

    assert ready.add_tasks("a", "b", "c")["a"]["status"] == "ServerError"
    assert [task.id for task in ready.batch.list_tasks("job")] == ["c"]
    assert [task.id for task in ready.batch.list_tasks("job")] == ["b", "c"]


def test_scheduling_delay_holds_tasks_back(ready: Cloud) -> None:
    ready.configure(scheduling_delay=0.2)

    ready.run("true")

    task = ready.batch.get_task("job", "task")
    assert (task.execution_info.start_time - task.creation_time).total_seconds() >= 0.19


@pytest.mark.parametrize("keep_first", [False, True])
def test_rerun_is_not_counted(ready: Cloud, keep_first: bool) -> None:
    ready.add_task("task", shell("touch $$; echo $$ $PWD/$$; sleep 600"))
    pid, file = ready.output("task").split()

    ready.rerun_task("job", "task", keep_first=keep_first)

    assert ready.output("task").split()[0] != pid
    assert (is_alive(int(pid)), Path(file).exists()) == (keep_first, keep_first)
    info = ready.tasks()[0]["executionInfo"]
    assert (info["retryCount"], info["requeueCount"]) == (0, 0)


def test_signal_reaches_the_matching_descendant_alone(ready: Cloud) -> None:
    ready.add_task("task", shell("sleep 601 & echo $!; wait"))
    child = psutil.Process(int(ready.output("task")))
    until(lambda: child.name() == "sleep")

    assert ready.signal_task("job", "task", signal.SIGSTOP, match="sleep 601") == [child.pid]
    assert until(lambda: child.status() == psutil.STATUS_STOPPED)


def test_control_refuses_nonsense_and_a_wrong_key(cloud: Cloud) -> None:
    with pytest.raises(EmulatorError, match="no operation named 'list_task'"):
        cloud.throttle("list_task")
    with pytest.raises(EmulatorError, match="from 0 to 1"):
        cloud.fail(rate=30)
    with pytest.raises(EmulatorError, match="'nowhere' does not exist"):
        cloud.preempt("nowhere")
    with pytest.raises(EmulatorError, match="account key"):
        Control(dataclasses.replace(cloud.account, key="wrong")).jobs()


class Wire:
    """A listener that stands for the driver, and connections to it through a node's proxy."""

    def __init__(self, proxy_port: int, stack: ExitStack) -> None:
        self._proxy_port = proxy_port
        self._stack = stack
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def dial(self, host: str = "127.0.0.1") -> socket.socket:
        node = self._stack.enter_context(
            socket.create_connection(("127.0.0.1", self._proxy_port), timeout=10)
        )
        node.sendall(f"CONNECT {host}:{self._listener.getsockname()[1]} HTTP/1.0\r\n\r\n".encode())
        return node

    def answer(self, node: socket.socket) -> socket.socket:
        assert b" 200 " in node.recv(100)
        return self._stack.enter_context(self._listener.accept()[0])


@pytest.fixture
def wire(ready: Cloud) -> Iterator[Wire]:
    ready.run(shell("echo $grpc_proxy"))
    with ExitStack() as stack:
        yield Wire(int(ready.read("task").rsplit(":", 1)[1]), stack)


def test_cut_link_resets_and_refuses_until_mended(ready: Cloud, wire: Wire) -> None:
    driver = wire.answer(node := wire.dial())
    node.sendall(b"hello")
    assert driver.recv(10) == b"hello"

    ready.cut_links(ready.node_id())

    for end in (node, driver, wire.dial()):
        with pytest.raises(ConnectionResetError):
            end.recv(10)
    ready.mend_links()
    assert wire.answer(wire.dial())


def test_silenced_link_stays_dead_after_mending(ready: Cloud, wire: Wire) -> None:
    driver = wire.answer(node := wire.dial())

    ready.cut_links(silent=True, seconds=0.1)
    wire.answer(wire.dial())  # Hangs until the mending.
    node.sendall(b"lost")
    node.close()

    driver.settimeout(0.1)
    with pytest.raises(TimeoutError):
        driver.recv(10)


def test_proxy_refuses_a_target_that_is_not_a_loopback_address(wire: Wire) -> None:
    # Were the guard to fail, this address would still lead only to the test's own listener.
    assert b" 403 " in wire.dial("0.0.0.0").recv(100)
