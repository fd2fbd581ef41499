"""The addresses of pools and nodes, and the inbound endpoints that lead from one to the other."""

import asyncio
import ipaddress
import secrets
import sys

from reef_azbatch.emulator.nodes.model import Json, Node
from reef_azbatch.emulator.nodes.relay import Relay, RelayGroup, Tunnel


def frontend_ports(nat_pool: Json) -> range:
    return range(nat_pool["frontendPortRangeStart"], nat_pool["frontendPortRangeEnd"] + 1)


def source_ports(text: str) -> range:
    """The ports that "*", "22" or "100-200" stands for."""
    first, _, last = ("0-65535" if text == "*" else text).partition("-")
    return range(int(first), int(last or first) + 1)


def _allows(rules: list[Json], host: str, port: int) -> bool:
    for rule in sorted(rules, key=lambda rule: rule["priority"]):
        prefix = rule["sourceAddressPrefix"]
        if prefix[0].isdigit():
            covers = ipaddress.ip_address(host) in ipaddress.ip_network(prefix, strict=False)
        else:
            covers = prefix.lower() in ("*", "internet")
        if covers and any(port in source_ports(each) for each in rule.get("sourcePortRanges") or ["*"]):
            return bool(rule["access"] == "allow")
    return not rules


class _Forwarder(Relay):
    def __init__(self, mode: str, node: Node, nat_pool: Json, port: int) -> None:
        super().__init__(mode, (node.pool.address, port))
        self._backend = node.address, nat_pool["backendPort"]
        self._rules = nat_pool.get("networkSecurityGroupRules", [])

    async def connect(self, tunnel: Tunnel, source: asyncio.StreamReader, back: asyncio.StreamWriter) -> None:
        peer = back.get_extra_info("peername")
        if not peer or not _allows(self._rules, *peer):
            while await source.read(1 << 16):  # A security group drops packets, and answers nothing.
                pass
            return
        await self.wait_while_silent(back)
        await self.join(tunnel, (source, back), await asyncio.open_connection(*self._backend))


class Endpoints(RelayGroup):
    def __init__(self) -> None:
        super().__init__()
        self._addresses: set[str] = set()

    def new_address(self) -> str:
        """Drawn at random, so that emulators side by side can use the same ports."""
        if sys.platform != "linux":
            return "127.0.0.1"  # Elsewhere, the rest of 127/8 has to be configured first.
        while True:
            address = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
            if address not in self._addresses:
                self._addresses.add(address)
                return address

    def open(self, node: Node) -> bool:
        """Give a node a port of each of its pool's ranges. False if a range has none left."""
        forwarders = self._relays[node] = []
        configuration = node.pool.spec.get("networkConfiguration", {}).get("endpointConfiguration", {})
        for nat_pool in configuration.get("inboundNATPools", ()):
            forwarder = self._listen(node, nat_pool)
            if forwarder is None:
                self.forget(node)
                return False
            forwarders.append(forwarder)
            node.endpoints.append(
                {
                    "name": f"{nat_pool['name']}.{node.pool.nodes_ever}",
                    "protocol": nat_pool["protocol"],
                    "publicIPAddress": node.pool.address,
                    "publicFQDN": node.pool.address,  # Any name would have to be looked up.
                    "frontendPort": forwarder.port,
                    "backendPort": nat_pool["backendPort"],
                }
            )
        return True

    def _listen(self, node: Node, nat_pool: Json) -> _Forwarder | None:
        taken = {each["frontendPort"] for other in node.pool.nodes.values() for each in other.endpoints}
        for port in frontend_ports(nat_pool):
            if port not in taken:
                try:
                    return _Forwarder(self.mode, node, nat_pool, port)
                except OSError:
                    continue  # Another program on this machine has it.
        return None
