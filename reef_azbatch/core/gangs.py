"""Gangs: requests whose containers are allocated together or not at all.

Batch places tasks one by one, in no promised order, so two gangs could each hold half a pool for ever.
Within a driver only a pool's oldest gang has tasks. Another driver's gang cannot be seen, so a gang that is
stuck with part of a shared pool gives it all back, rests and asks again, at times that differ by driver.

A task's id serves once, so a member may go through several tasks. Once the gang has formed, its members
are ordinary containers.
"""

import hashlib
from collections.abc import Iterator

from reef_azbatch.core.effects import Effects
from reef_azbatch.core.lifecycle import add_task, allocate, drop_task
from reef_azbatch.core.notices import Cause, WaitReason
from reef_azbatch.core.state import ContainerRecord, Explanation, GangRecord, PoolRecord, State
from reef_azbatch.core.views import NodeState
from reef_azbatch.units import counted

# All in poll intervals, since that is how soon a driver learns what Batch did.
POLLS_BEFORE_GIVING_WAY = 6
POLLS_OF_REST = 2
POLLS_PAST_A_NOTICE = 4
# Both double each time: the wait in case Batch is only slow, and the rest so that two rivals' rests meet.
MAX_DOUBLINGS = 2


def advance(state: State, pool: PoolRecord) -> Effects:
    """After every input: form the oldest gang if it is complete, and give the next its turn."""
    while pool.gangs and state.now >= (gang := pool.gangs[0]).resting_until:
        if gang.first.task_id not in state.tasks:
            gang.placed, gang.placed_since = 0, state.now
            for record in gang.members.values():
                yield from add_task(state, record)
        if not all(_is_ready(pool, record) for record in gang.members.values()):
            return
        yield from _form(state, pool.gangs.pop(0))


def _is_ready(pool: PoolRecord, record: ContainerRecord) -> bool:
    online = record.shim is not None and record.shim.connected and record.symptom is None
    return online and record.node is not None and record.node_id not in pool.evicting_nodes


def _form(state: State, gang: GangRecord) -> Effects:
    by_node: dict[str | None, list[ContainerRecord]] = {}
    for record in gang.members.values():
        by_node.setdefault(record.node_id, []).append(record)
        record.gang = None
    ranked = [record for neighbours in by_node.values() for record in neighbours]
    peers = tuple(record.node for record in ranked if record.node)
    for rank, record in enumerate(ranked):
        yield from allocate(state, record, rank, peers)


def avoid_node(state: State, record: ContainerRecord, eviction_at: float) -> None:
    """No gang forms on this node for now. A member there waits to be evicted, and then gets a new task."""
    if record.node_id:
        until = eviction_at + POLLS_PAST_A_NOTICE * state.rules.poll_interval
        state.pools[record.pool].evicting_nodes[record.node_id] = until


def is_worth_replacing(record: ContainerRecord, cause: Cause) -> bool:
    # A shim that never got through points to a mistake, which its replacement would only repeat.
    return cause.by_platform and (record.shim is not None or cause is not Cause.UNREACHABLE)


def replace_task(state: State, gang: GangRecord, record: ContainerRecord) -> Effects:
    yield from _start_over(state, gang, record)
    yield from add_task(state, gang.members[record.id])


def _start_over(state: State, gang: GangRecord, old: ContainerRecord) -> Effects:
    gang.replacements += 1
    task_id = f"{old.id}-r{gang.replacements}"
    gang.members[old.id] = state.containers[old.id] = state.pools[old.pool].pending[old.id] = ContainerRecord(
        old.id,
        task_id,
        old.pool,
        old.share,
        old.requested_at,
        old.deadline,
        old.idle_timeout,
        gang,
        old.reader,
    )
    yield from drop_task(state, old, "its gang has replaced it")


def give_way_if_stuck(state: State, pool: PoolRecord) -> Effects:
    """At each tick: retreat from what may be a deadlock with another driver."""
    pool.evicting_nodes = {node: until for node, until in pool.evicting_nodes.items() if until > state.now}
    if not pool.gangs:
        return
    gang, poll = pool.gangs[0], state.rules.poll_interval
    placed = sum(record.node_id is not None for record in gang.members.values())
    if placed != gang.placed:
        gang.placed, gang.placed_since = placed, state.now
    if not pool.terms.shared or placed in (0, len(gang.members)):
        return
    unit = poll * 2 ** min(gang.retreats, MAX_DOUBLINGS)
    waited = state.now - gang.placed_since
    if waited >= POLLS_BEFORE_GIVING_WAY * unit * _jitter(gang, "wait") and _is_contested(state, pool):
        gang.resting_until = state.now + POLLS_OF_REST * unit * _jitter(gang, "rest")
        gang.retreats += 1
        for record in list(gang.members.values()):
            yield from _start_over(state, gang, record)


def _jitter(gang: GangRecord, purpose: str) -> float:
    """A factor from 1 to 2."""
    digest = hashlib.sha256(f"{gang.seed} {gang.retreats} {purpose}".encode()).digest()
    return 1 + int.from_bytes(digest[:4], "big") / 2**32


def _is_contested(state: State, pool: PoolRecord) -> bool:
    """Whether someone else holds slots, and no more are about to come."""
    if (view := pool.view) is None:
        return True
    if view.resizing or any(node.state is NodeState.STARTING for node in view.nodes):
        return False
    ours = sum(record.share.slots for record in state.tasks_in(pool) if record.node_id)
    return sum(node.busy_slots for node in view.nodes) > ours + pool.terms.has_head


def explain(state: State, pool: PoolRecord) -> Iterator[Explanation]:
    if not pool.gangs:
        return
    gang, shape, view = pool.gangs[0], pool.terms.shape, pool.view
    size, share = len(gang.members), gang.first.share
    if pool.terms.shared and view and not view.resizing and view.nodes:
        room = shape.room(share, len(view.nodes), head=pool.terms.has_head)
        if room < size:
            yield Explanation(
                WaitReason.POOL_TOO_SMALL,
                f"A gang of {size} takes {counted(share.slots, 'slot')} a member, and {shape.name} has room "
                f"for {room} ({counted(len(view.nodes), 'node')} of {counted(shape.slots_per_node, 'slot')})."
                " It can form only if the pool grows.",
            )
    if state.now < gang.resting_until:
        yield Explanation(
            WaitReason.GANG_GAVE_WAY,
            f"A gang of {size} got only part of {shape.name}, which others are using. It has given that "
            "back, so that another gang can form, and will ask again.",
        )
    if len(pool.gangs) > 1:
        yield Explanation(
            WaitReason.GANG_QUEUED,
            f"Gangs form one at a time, oldest first: a gang of {size}, then {len(pool.gangs) - 1} more.",
        )
