"""Decides when a pool is read, and sizes the job's own: it grows with requests, and gives back idle nodes.

Batch allows one operation on a pool at a time, so each reading leads to at most one.
"""

from collections import Counter
from dataclasses import replace

from reef_azbatch.core import effects, inputs
from reef_azbatch.core.effects import Effects
from reef_azbatch.core.lifecycle import fail_pending
from reef_azbatch.core.state import Phase, PoolRecord, State
from reef_azbatch.core.views import NodeState, NodeView, PoolView
from reef_azbatch.errors import AllocationError

# Batch makes a job's own pool some time after the job.
POLLS_TO_APPEAR = 60
POLLS_BETWEEN_RESIZE_RETRIES = 12
MAX_NODES_PER_REMOVAL = 100
_ON_THEIR_WAY = (NodeState.STARTING, NodeState.REBOOTING, NodeState.GONE)


def on_pool_read_due(state: State, pool: PoolRecord, _: inputs.PoolReadDue) -> Effects:
    """A pool is read while containers wait, to learn why, and while it may have nodes to give back."""
    if pool.pending or _may_have_spare_nodes(state, pool):
        yield effects.ReadPool(pool.name)


def _may_have_spare_nodes(state: State, pool: PoolRecord) -> bool:
    if not pool.terms.owned:
        return False
    # An earlier driver of the same job may have grown it.
    return pool.terms.shared if pool.node_count is None else pool.node_count > nodes_needed(state, pool)


def on_pool_read(state: State, pool: PoolRecord, read: inputs.PoolRead) -> Effects:
    if (view := read.view) is None:
        yield from _on_pool_missing(state, pool)
        return
    pool.node_count = max(view.target_nodes, len(view.nodes))
    # Batch clears the errors during each retry, though nothing has been mended.
    pool.resize_errors = view.resize_errors or (pool.resize_errors if view.resizing else ())
    wanted = 0
    if pool.terms.owned:
        wanted, idle = _nodes_wanted(state, pool, view), _note_idle_nodes(state, pool, view)
        if not view.resizing and not pool.pending:
            yield from _shrink(state, pool, view, idle)
        elif not view.resizing:
            # A removal that fell through leaves its nodes closed to tasks.
            if closed := tuple(node.id for node in view.nodes if node.state is NodeState.OFFLINE):
                yield effects.OpenNodes(pool.name, closed)
                view = replace(view, resizing=True)
            retry_at = pool.resized_at + POLLS_BETWEEN_RESIZE_RETRIES * state.rules.poll_interval
            if wanted > len(view.nodes) and (not view.resize_errors or state.now >= retry_at):
                yield _resize(state, pool, wanted)
                view = replace(view, resizing=True, target_nodes=wanted)
    if pool.pending:
        yield effects.ReadPoolErrors(pool.name, replace(view, resize_errors=pool.resize_errors))
    if wanted <= view.target_nodes:
        yield effects.ReadPoolLessOften(pool.name)


def _on_pool_missing(state: State, pool: PoolRecord) -> Effects:
    if pool.missing_since is None:
        pool.missing_since = state.now
    in_time = state.now - pool.missing_since < POLLS_TO_APPEAR * state.rules.poll_interval
    if not (pool.terms.owned and pool.node_count is None and in_time):
        error = AllocationError(f"No container can come, because {pool.terms.shape.name} has been deleted.")
        yield from fail_pending(state, pool, error)


def on_pool_refused(state: State, pool: PoolRecord, refused: inputs.PoolRefused) -> Effects:
    yield from fail_pending(state, pool, refused.error)


def _nodes_wanted(state: State, pool: PoolRecord, view: PoolView) -> int:
    needed = nodes_needed(state, pool)
    # Nodes like these count toward the target. If all new nodes turn unusable, the pool only doubles.
    evicted = sum(node.state is NodeState.PREEMPTED for node in view.nodes)
    unusable = sum(node.state is NodeState.UNUSABLE for node in view.nodes)
    return min(needed + evicted + min(unusable, needed), pool.terms.max_nodes)


def nodes_needed(state: State, pool: PoolRecord) -> int:
    """The nodes that hold a container now, and enough more for the rest, largest first."""
    capacity = pool.terms.shape.slots_per_node
    taken: Counter[str] = Counter()
    unplaced: Counter[int] = Counter()
    if pool.terms.has_head:
        taken[pool.head_node or ""] = 1
    for record in state.tasks_in(pool):
        if record.phase is Phase.RELEASING or record.symptom:
            continue
        if record.node_id:
            taken[record.node_id] += record.share.slots
        else:
            unplaced[record.share.slots] += 1
    # Nodes are counted by how many slots they have free, so the cost does not grow with their number.
    free = Counter(max(0, capacity - slots) for slots in taken.values())
    for slots, count in sorted(unplaced.items(), reverse=True):
        while count:
            room = min((room for room, nodes in free.items() if nodes and room >= slots), default=None)
            if room is None:
                free[capacity] += -(-count // (capacity // slots))
                continue
            moved = min(count, free[room])
            free[room] -= moved
            free[room - slots] += moved
            count -= moved
    return sum(free.values())


def _note_idle_nodes(state: State, pool: PoolRecord, view: PoolView) -> list[NodeView]:
    """The nodes that have been of no use for long enough."""
    held = {record.node_id for record in state.tasks_in(pool)}
    unused = [
        node
        for node in view.nodes
        if node.id not in held and node.state not in _ON_THEIR_WAY and not node.busy_slots
    ]
    pool.unused_since = {node.id: pool.unused_since.get(node.id, state.now) for node in unused}
    since = state.now - state.rules.node_idle_timeout
    idle = [node for node in unused if pool.unused_since[node.id] <= since]
    if pool.terms.has_head and pool.head_node is None:
        return [node for node in idle if node.spot]  # The head is waiting for one of the rest.
    return [node for node in idle if node.id != pool.head_node]


def _shrink(state: State, pool: PoolRecord, view: PoolView, idle: list[NodeView]) -> Effects:
    if view.target_nodes > (present := max(len(view.nodes), pool.terms.has_head)):
        # Batch goes on seeking spot nodes that it could not get, long after anyone wants them.
        yield _resize(state, pool, present)
    elif idle := idle[:MAX_NODES_PER_REMOVAL]:
        # Batch may place a task at any moment, so close the nodes first and then look again.
        still_open = tuple(node.id for node in idle if node.state is NodeState.READY)
        yield effects.CloseNodes(pool.name, tuple(node.id for node in idle), still_open)


def on_nodes_closed(state: State, pool: PoolRecord, closed: inputs.NodesClosed) -> Effects:
    staying = tuple(node.id for node in closed.nodes if node.busy_slots or pool.pending)
    if staying:
        yield effects.OpenNodes(pool.name, staying)
    if leaving := tuple(node.id for node in closed.nodes if node.id not in staying):
        yield effects.RemoveNodes(pool.name, leaving)


def _resize(state: State, pool: PoolRecord, nodes: int) -> effects.Resize:
    dedicated = int(pool.terms.has_head if pool.terms.spot else nodes)
    pool.node_count = max(pool.node_count or 0, nodes)
    pool.resized_at = state.now
    return effects.Resize(pool.name, dedicated, nodes - dedicated)
