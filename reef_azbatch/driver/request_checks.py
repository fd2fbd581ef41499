"""Refuses a gang that could never form or never talk, while the caller is still there to be told."""

from __future__ import annotations

from typing import TYPE_CHECKING

from reef_azbatch.core.sizes import Share
from reef_azbatch.errors import RequestTooLarge, SettingsError
from reef_azbatch.protocol.contract import MAX_NODES_WITH_INTER_NODE
from reef_azbatch.settings import Settings
from reef_azbatch.units import counted

if TYPE_CHECKING:
    from reef_azbatch.cloud.placement import Placement

# The members' addresses must fit in one environment variable, for which Linux allows 128 KiB.
MAX_GANG_SIZE = 8000


def check_gang(size: int, share: Share, placement: Placement, settings: Settings) -> None:
    shape = placement.shape
    if size > 1 and not placement.inter_node:
        remedy = (
            "Batch fixes that when a pool is made: use one with enableInterNodeCommunication, or leave out "
            "pool_id and set vm_size, max_nodes and inter_node = true"
            if settings.pool_id
            else f"Set inter_node = true, with max_nodes at most {MAX_NODES_WITH_INTER_NODE}"
        )
        raise SettingsError(
            f"A gang's members must reach each other, but {shape.name} has no inter-node communication. "
            f"{remedy}."
        )
    # An existing pool may be resized at any time, up to Batch's cap.
    nodes = max(MAX_NODES_WITH_INTER_NODE, placement.max_nodes) if settings.pool_id else placement.max_nodes
    room = shape.room(share, nodes, head=placement.head is not None)
    if size > room:
        limit = "Batch's cap" if settings.pool_id else "max_nodes"
        head = f", less one slot for the {placement.head.value}" if placement.head else ""
        remedy = "Use larger nodes" if nodes >= MAX_NODES_WITH_INTER_NODE else "Raise max_nodes"
        raise RequestTooLarge(
            f"A gang of {size} takes {counted(share.slots, 'slot')} a member, but {shape.name} has room for "
            f"{room} at most: {counted(nodes, 'node')} ({limit}) of {counted(shape.slots_per_node, 'slot')}"
            f"{head}. {remedy}, or ask for fewer or smaller members."
        )
