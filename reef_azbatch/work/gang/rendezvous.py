"""What `torch.distributed` needs to know, some of which only the nodes can tell."""

from collections.abc import Sequence
from dataclasses import dataclass

from reef_azbatch.driver.container import Container

# Runs in the user's environment, so it has only the standard library. It sends nothing.
_SURVEY = """
import fcntl, ipaddress, json, os, random, socket, struct, sys

def interface_of(address):
    names = [name for _, name in socket.if_nameindex()]
    if ipaddress.ip_address(address).is_loopback:
        return next(name for name in names if name.startswith("lo"))
    with socket.socket() as probe:
        for name in names:
            try:
                reply = fcntl.ioctl(probe, 0x8915, struct.pack("256s", name.encode()))  # SIOCGIFADDR
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    sys.exit(f"No network interface has the node's address, {address}. In Docker, keep the host's network.")

def free_port():
    # Below the range of outgoing connections, one of which could take it before rank 0 listens.
    for port in random.sample(range(24000, 29000), 5000):
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    sys.exit("No port from 24000 to 28999 is free. Stop whatever holds them.")

devices = [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
print(json.dumps({"interface": interface_of(sys.argv[1]), "port": free_port(), "devices": devices}))
"""


@dataclass(frozen=True)
class Survey:
    interface: str
    port: int
    devices: list[str]


def survey_command(container: Container) -> list[str]:
    return ["python", "-I", "-S", "-c", _SURVEY, container.node.address]


def variables(rank: int, members: Sequence[Container], surveys: Sequence[Survey]) -> dict[str, str]:
    """For one rank's launch. Both sequences are in rank order."""
    member = members[rank]
    neighbours = [other for other, node in enumerate(member.peers) if node.id == member.node.id]
    found = {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(members)),
        "LOCAL_RANK": str(neighbours.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(neighbours)),
        "MASTER_ADDR": members[0].node.address,
        "MASTER_PORT": str(surveys[0].port),
        "GLOO_SOCKET_IFNAME": surveys[rank].interface,
        "TP_SOCKET_IFNAME": surveys[rank].interface,
        "NCCL_SOCKET_IFNAME": f"={surveys[rank].interface}",  # Without '=' it is a prefix.
    }
    if member.gpus:
        # Neighbours share one list, ordered so that device number LOCAL_RANK is each one's own.
        rounds = zip(*(surveys[other].devices for other in neighbours), strict=False)
        found["CUDA_VISIBLE_DEVICES"] = ",".join(device for devices in rounds for device in devices)
    return found
