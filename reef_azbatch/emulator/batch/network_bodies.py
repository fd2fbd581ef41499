"""A pool's `networkConfiguration`, with Azure's rules for inbound endpoints."""

import ipaddress
import itertools
from typing import Any

from reef_azbatch.emulator.common.checks import (
    array,
    choice,
    default,
    flag,
    integer,
    matching,
    only,
    record,
    required,
    text,
)
from reef_azbatch.emulator.common.errors import invalid_property
from reef_azbatch.emulator.nodes.endpoints import frontend_ports, source_ports

_RESERVED_BACKEND_PORTS = (29876, 29877)
_RESERVED_FRONTEND_PORTS = range(50000, 55001)
_MIN_PORTS = 40
_MAX_RULES = 25
_TAGS = ("*", "internet", "virtualnetwork", "azureloadbalancer")


def _overlap(ranges: list[range]) -> bool:
    ordered = sorted(ranges, key=lambda each: each.start)
    return any(first.stop > second.start for first, second in itertools.pairwise(ordered))


def _source_prefix(name: str, value: Any) -> Any:
    if text(name, value).lower() not in _TAGS:
        try:
            ipaddress.IPv4Network(value, strict=False)
        except ValueError:
            raise invalid_property(
                name, value, "it must be an address, a subnet, a default tag or *"
            ) from None
    return value


def _source_port_ranges(name: str, value: Any) -> Any:
    texts = array(matching(r"\*|[0-9]{1,5}(-[0-9]{1,5})?", "it must be *, a port or a range"))(name, value)
    ranges = [source_ports(each) for each in texts]
    if _overlap(ranges) or any(not each or each.stop > 65536 for each in ranges):
        raise invalid_property(name, ",".join(texts), "the ranges must be within 0 to 65535, and not overlap")
    return texts


_RULE = record(
    priority=required(integer(150, 4096)),
    access=required(choice("allow", "deny")),
    sourceAddressPrefix=required(_source_prefix),
    sourcePortRanges=_source_port_ranges,
)
_ENDPOINT_NAME = matching(
    r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,75}[A-Za-z0-9_])?",
    "a name is up to 77 letters, digits, underscores, periods and hyphens",
)
_NAT_POOL = record(
    name=required(_ENDPOINT_NAME),
    protocol=required(only("tcp")),
    backendPort=required(integer(1, 65535)),
    frontendPortRangeStart=required(integer(1, 65534)),
    frontendPortRangeEnd=required(integer(1, 65534)),
    networkSecurityGroupRules=array(_RULE),
)


def _nat_pools(name: str, value: Any) -> Any:
    pools = array(_NAT_POOL, at_most=5)(name, value)
    for pool in pools:
        if pool["backendPort"] in _RESERVED_BACKEND_PORTS:
            raise invalid_property("backendPort", pool["backendPort"], "the port is reserved")
        if len(frontend_ports(pool)) < _MIN_PORTS:
            reason = f"a range must hold at least {_MIN_PORTS} ports"
            raise invalid_property("frontendPortRangeEnd", pool["frontendPortRangeEnd"], reason)
    if _overlap([_RESERVED_FRONTEND_PORTS, *map(frontend_ports, pools)]):
        starts = [pool["frontendPortRangeStart"] for pool in pools]
        reason = "ranges cannot overlap each other, or the reserved ports 50000 to 55000"
        raise invalid_property("frontendPortRangeStart", starts, reason)
    priorities = [rule["priority"] for pool in pools for rule in pool.get("networkSecurityGroupRules", ())]
    if len(priorities) > _MAX_RULES:
        raise invalid_property(
            "networkSecurityGroupRules", len(priorities), f"a pool has {_MAX_RULES} at most"
        )
    unique = {
        "name": [pool["name"].lower() for pool in pools],
        "backendPort": [pool["backendPort"] for pool in pools],
        "priority": priorities,
    }
    for key, values in unique.items():
        if len(set(values)) < len(values):
            raise invalid_property(key, values, "it must be unique within the pool")
    return pools


NETWORK = record(
    subnetId=matching(
        r"(?i)/subscriptions/[^/]+/resourceGroups/[^/]+/providers/Microsoft\.Network"
        r"/virtualNetworks/[^/]+/subnets/[^/]+",
        "it must be the resource id of a subnet",
    ),
    dynamicVNetAssignmentScope=default("none", only("none")),
    enableAcceleratedNetworking=flag,
    endpointConfiguration=record(inboundNATPools=required(_nat_pools)),
)
