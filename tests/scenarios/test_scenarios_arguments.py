"""No argument ends the job: a wrong one is refused to its caller, or fails only its own launch."""

import contextlib
import inspect
import logging
import math
import socket
from pathlib import Path

import pytest
from driving import PATIENCE

from reef_azbatch import BadInput, Fleet, Gang, GangFailed, LaunchError, Released
from reef_azbatch.driver.launch_spec import LaunchOptions


class Awkward:
    """As an array, it cannot say whether it is true or equal."""

    def __bool__(self):
        raise ValueError("ambiguous")

    def __eq__(self, other):
        return self

    __hash__ = None


async def coroutine_function(*_):
    pass


ODD = [None, True, False, -1, 0, 2.5, 10**400, math.nan, math.inf, 1j, ..., object(), Awkward(), int]
ODD += ["", "x", "x\0", "\ud800", "caf\udce9", "x" * 300, b"x", Path("x"), coroutine_function]
ODD += [[], [None], [["x"]], ["\ud800"], ["caf\udce9"], {"x"}, {1: 2}, {"x": None}, {"x": "\ud800"}]
ODD += [{"\ud800": "x"}]


@pytest.fixture
def driver(start, caplog):
    """Afterwards its job must still run a process, and nothing may have gone wrong inside the driver."""
    driver = start(max_nodes=2)
    witness = driver.container(idle_timeout=None)
    yield driver
    assert driver.run(witness, ["true"]).ok
    assert [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]


def accepted(function, names, **usual):
    """Calls `function` with each odd value for each name, and yields what the calls that pass return."""
    with pytest.raises(TypeError, match="no_such_option"):
        function(**usual, no_such_option=1)
    faults = []
    for name in names:
        for value in ODD:
            try:
                yield function(**usual | {name: value})
            except ValueError:  # As BadInput is, and what an awkward value raises by itself.
                continue
            except Exception as error:
                faults.append(f"{name}={value!r:.40}: {error!r:.100}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"channel": True}, "channel"),
        ({"command": {"sleep", "1"}}, "must be a list"),
        ({"env": {"NAME": "\ud800"}}, "NAME is not valid Unicode"),
        ({"config": "\ud800"}, "config is not valid Unicode"),
        ({"outputs": 5}, "must be text"),
        ({"eviction_signal": True}, "not a signal"),
        ({"on_output": coroutine_function}, "async"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_launch_is_refused_with_the_cause(container, arguments, words):
    with pytest.raises(BadInput, match=words):
        container.launch(**{"command": ["cat"]} | arguments)

    assert container.launch(["true"]).wait(PATIENCE).ok


def test_the_arguments_of_a_launch(driver):
    container = driver.container()
    Path("x").write_text("a file to ship")
    names = ["command", *LaunchOptions.__annotations__]

    for process in accepted(container.launch, names, command=["true"]):
        with contextlib.suppress(LaunchError):
            process.wait(PATIENCE)


def test_a_file_that_cannot_be_named_on_the_wire_costs_at_most_its_launch(driver):
    Path("large").write_bytes(bytes(2 << 20))

    with contextlib.suppress(BadInput, LaunchError):
        driver.run(driver.container(), ["true"], files={"\ud800": "large"})


def test_the_arguments_of_a_process_and_of_its_container(driver):
    container = driver.container()
    for method in ("stop", "signal", "output", "wait"):
        process = driver.started(container, ["true" if method == "wait" else "sleep", "600"]).process
        if method == "wait":
            process.wait(PATIENCE)
        list(accepted(getattr(process, method), keywords(getattr(process, method))))
    list(accepted(container.release, ["grace"]))


def test_the_arguments_of_the_manager(driver):
    for request in accepted(driver.request, keywords(driver.request)):
        request.cancel()
    for timer in accepted(driver.set_timer, keywords(driver.set_timer), delay=0):
        timer.cancel()
    list(accepted(driver.capacity, keywords(driver.capacity)))
    list(accepted(driver.events, keywords(driver.events)))


@pytest.mark.slow
def test_the_arguments_of_a_fleet(driver):
    for fleet in accepted(Fleet, keywords(Fleet)[1:], manager=driver, size=1):
        fleet.close()
    fleet = Fleet(driver, 0)
    for method in (fleet.scale, fleet.observe, fleet.events):
        list(accepted(method, keywords(method)))


@pytest.mark.slow
def test_the_arguments_of_a_gang(driver):
    Path("x").mkdir()
    usual = {"manager": driver, "size": 1, "command": ["true"], "checkpoint": "ckpt"}

    for gang in accepted(Gang, [*keywords(Gang), *LaunchOptions.__annotations__], **usual):
        gang.stop()
        with pytest.raises(GangFailed, match="was stopped"):
            gang.wait(PATIENCE)


@pytest.mark.slow
def test_the_arguments_of_the_network(start):
    driver = start(route="gateway")
    witness, network = driver.container(), driver.network
    with socket.create_server((witness.node.address, 0)) as server:
        port = server.getsockname()[1]
        for exposed in accepted(network.expose, ["port"]):
            exposed.close()
        for reached in accepted(network.reach, ["host", "port"], host=witness.node.address, port=port):
            reached.close()
        for host in ("\ud800", f"{witness.node.address}\0", "127.0.0..1"):
            with pytest.raises(BadInput, match="host"):
                network.reach(host, port)
    assert driver.run(witness, ["true"]).ok


def test_only_an_event_of_ones_own_can_be_posted(shared_driver, container):
    promise = shared_driver.promise()

    with pytest.raises(BadInput, match="Posted, not Released"):
        promise.post(Released(container, idle=False))

    promise.cancel()
    assert shared_driver.run(container, ["true"]).ok
