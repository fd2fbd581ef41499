import math
import random

import pytest
from core_scenario import POOL, P, Scenario, node

from reef_azbatch.core import inputs
from reef_azbatch.core.effects import AddTask, SendRelease, TerminateTask
from reef_azbatch.core.notices import Allocated, AllocationFailed, Released, Waiting, WaitReason
from reef_azbatch.core.views import NodeState, NodeView, PoolView, TaskState, TaskView
from reef_azbatch.errors import AllocationTimeout, ShimFailed


class Gangs(Scenario):
    def __init__(self, **terms):
        self.held = []
        super().__init__(**terms)

    def tell(self, happened):
        effects = super().tell(happened)
        for effect in effects:
            if isinstance(effect, AddTask):
                self.held.append(effect.task_id)
                super().tell(inputs.TaskAdded(effect.task_id))
            elif isinstance(effect, TerminateTask):
                self.held.remove(effect.task_id)
        return effects

    def gang(self, names, *, timeout=math.inf, seed=0):
        self.tell(inputs.Requested(P, tuple(names), POOL.share(1, None, 0), timeout, math.inf, seed))

    def online(self, task_id, node_id="n1"):
        self.tell(inputs.ShimOnline(task_id, "first", node_id))
        self.tell(inputs.NodeFound(task_id, node(node_id)))

    def tasks(self, kind):
        return [effect.task_id for effect in self.effects(kind)]

    def pool(self, *busy, resizing=False):
        nodes = tuple(NodeView(f"n{i}", NodeState.READY, busy_slots=slots) for i, slots in enumerate(busy))
        self.tell(inputs.PoolErrorsRead(P, PoolView(resizing, len(nodes), nodes=nodes, slots_per_node=4)))

    def reasons(self):
        return [event.reason for event in self.events(Waiting)]


@pytest.fixture
def world():
    return Gangs()


def test_nobody_is_allocated_until_all_are_online_and_neighbours_get_adjacent_ranks(world):
    world.gang("abc")
    world.online("a", "n1")
    world.online("b", "n2")
    assert world.events(Allocated) == []

    world.online("c", "n1")

    assert [(event.rank, event.container_id) for event in world.events(Allocated)] == [*enumerate("acb")]
    assert [each.id for each in world.events(Allocated)[0].peers] == ["n1", "n1", "n2"]


def test_a_member_whose_stream_is_down_holds_the_gang_up_until_it_is_back(world):
    world.gang("ab")
    world.online("a")
    world.tell(inputs.StreamDropped("a"))
    world.online("b")
    assert world.events(Allocated) == []

    world.tell(inputs.ShimOnline("a", "first", "n1"))

    assert len(world.events(Allocated)) == 2


def test_the_deadline_frees_what_was_held_and_gives_the_next_gang_its_turn(world):
    world.gang("ab", timeout=10)
    world.gang("xy")
    world.online("a")
    assert world.tasks(AddTask) == ["a", "b"]

    world.advance(10)

    errors = [event.error for event in world.events(AllocationFailed)]
    assert [type(error) for error in errors] == [AllocationTimeout] * 2
    assert "A gang of 2, with 1 online, did not form" in str(errors[0])
    assert world.tasks(TerminateTask) == ["a", "b"]
    assert world.tasks(AddTask) == ["a", "b", "x", "y"]
    assert WaitReason.GANG_QUEUED in world.reasons()


def test_cancelling_a_gang_whose_turn_has_not_come_asks_nothing_of_batch(world):
    world.gang("ab")
    world.gang("xy")

    world.tell(inputs.CancelAsked("y"))

    assert world.events() == [Released("x"), Released("y")]
    assert world.tasks(TerminateTask) == []


def test_a_member_evicted_while_the_gang_forms_gets_a_new_task_and_keeps_its_id(world):
    world.gang("ab")
    world.online("a")
    world.tell(inputs.ShimOnline("a", "second", "n2"))
    world.examined("a", node=NodeView("n1", NodeState.PREEMPTED))
    world.online("b")
    world.online("a-r1", "n2")

    assert world.tasks(TerminateTask) == ["a"]
    assert [(type(event), event.container_id) for event in world.events()] == [
        (Allocated, "a"),
        (Allocated, "b"),
    ]
    assert world.tell(inputs.ReleaseAsked("a", 5)) == [SendRelease("a-r1", 5)]


def test_a_member_whose_shim_cannot_start_fails_the_gang(world):
    world.gang("ab")
    world.online("a")

    world.poll(TaskView("b", TaskState.COMPLETED, exit_code=1))
    world.examined("b")

    assert [type(event.error) for event in world.events(AllocationFailed)] == [ShimFailed] * 2
    assert world.tasks(TerminateTask) == ["a"]


def test_no_gang_forms_on_a_node_with_a_notice_until_that_proves_a_false_alarm(world):
    other = world.allocated("other", node_id="n1")
    world.tell(inputs.EvictionAnnounced("other", 30))
    world.gang("a")
    world.online("a", "n1")

    world.advance(30, heard=[other, "a"])
    assert len(world.events(Allocated)) == 1
    world.advance(30, heard=[other, "a"])
    assert len(world.events(Allocated)) == 2


@pytest.mark.parametrize(
    ("shared", "busy", "resizing", "gives_way"),
    [(True, 4, False, True), (False, 4, False, False), (True, 1, False, False), (True, 4, True, False)],
)
def test_a_stuck_gang_gives_way_only_where_that_may_help_someone(shared, busy, resizing, gives_way):
    world = Gangs(shared=shared)
    world.gang("ab")
    world.online("a")
    world.pool(busy, resizing=resizing)

    world.advance(62, heard=["a"])

    assert bool(world.tasks(TerminateTask)) == (WaitReason.GANG_GAVE_WAY in world.reasons()) == gives_way


def test_a_pool_that_is_too_small_for_now_is_named_with_the_numbers(world):
    world.gang("abcde")

    world.pool(4)

    [waiting] = world.events(Waiting)
    assert (waiting.count, waiting.reason) == (5, WaitReason.POOL_TOO_SMALL)
    assert "room for 4 (1 node of 4 slots)" in waiting.message


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("count", [2, 3])
def test_drivers_that_each_hold_part_of_a_pool_all_get_their_turn(seed, count):
    """Gangs of four, room for six, and a Batch that always shares that out as evenly as it can."""
    chance = random.Random(seed)
    drivers = {Gangs(): [] for _ in range(count)}  # With their running tasks.
    for driver in drivers:
        driver.gang("abcd", seed=chance.getrandbits(64))
    for _ in range(1800):
        for driver, running in drivers.items():
            running[:] = [task for task in running if task in driver.held]
        while sum(map(len, drivers.values())) < 6:
            queued = [(d, t) for d in drivers for t in d.held if t not in drivers[d]]
            if not queued:
                break
            driver, task = min(queued, key=lambda each: (len(drivers[each[0]]), chance.random()))
            drivers[driver].append(task)
            driver.online(task)
        for driver, running in list(drivers.items()):
            driver.pool(4, 2)
            driver.advance(1, heard=running)
            if driver.events(Allocated):
                del drivers[driver]
        if not drivers:
            return
    pytest.fail("A gang never formed.")


@pytest.mark.parametrize("slots", range(1, 10))
def test_no_two_members_that_are_kept_apart_fit_on_one_node(slots):
    shape = type(POOL)(POOL.name, POOL.vm_size, POOL.node, slots)

    assert shape.room(shape.apart(shape.share(1, None, 0)), 3, head=False) == 3


def test_a_gang_that_gave_way_still_tells_its_own_reader_why_it_waits():
    world = Gangs(shared=True)
    world.tell(inputs.Requested(P, ("a", "b"), POOL.share(1, None, 0), math.inf, math.inf, 0, reader=7))
    world.online("a")
    world.pool(4)

    world.advance(62, heard=["a"])

    assert WaitReason.GANG_GAVE_WAY in world.reasons()
    assert {event.readers for event in world.events(Waiting)} == {frozenset({7})}
