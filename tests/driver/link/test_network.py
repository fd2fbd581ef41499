import socket
import socketserver
import threading

import pytest
from driving import PATIENCE, python, until

from reef_azbatch import BadInput, JobEnded, ReefError, Released

ECHO = """
import socket, sys
server = socket.create_server((sys.argv[1], 0))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer:
        peer.sendall(peer.makefile("rb").read().upper())
"""
ASK = """
import socket, sys
peer = socket.create_connection((sys.argv[1], int(sys.argv[2])))
peer.sendall(b"hello")
peer.shutdown(socket.SHUT_WR)
print(peer.makefile().read(), end="")
"""


class Shout(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read().upper())


@pytest.fixture
def port():
    with socketserver.TCPServer(("127.0.0.1", 0), Shout) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server.server_address[1]
        server.shutdown()


def ask(address, text=b"hello"):
    """The answer, or None if nothing listens there."""
    try:
        with socket.create_connection(address, PATIENCE) as peer, peer.makefile("rb") as answer:
            peer.sendall(text)
            peer.shutdown(socket.SHUT_WR)
            return answer.read()
    except OSError:
        return None


def ask_from(driver, container, address):
    return driver.run(container, [*python(ASK), address[0], str(address[1])]).process.stdout


def serve_in(container):
    process = container.launch([*python(ECHO), container.node.address])
    return container.node.address, int(next(process.output(timeout=PATIENCE)).data)


def test_on_a_direct_route_addresses_are_what_they_are(shared_driver):
    network = shared_driver.network

    assert (network.host, network.direct) == ("127.0.0.1", True)
    with network.expose(8786) as exposed, network.reach("127.0.0.9", 80) as reached:
        assert (exposed.address, reached) == (("127.0.0.1", 8786), ("127.0.0.9", 80))
    with pytest.raises(BadInput, match="port"):
        network.expose(0)
    with pytest.raises(BadInput, match=r"node\.address"):
        network.reach("", 80)


def test_containers_are_given_the_advertised_address(start):
    network = start(bind_address="127.0.0.5", advertise_address="127.0.0.6").network

    assert (network.host, network.expose(8786).address) == ("127.0.0.5", ("127.0.0.6", 8786))


def test_ports_work_both_ways_through_the_gateway_and_after_a_cut(start, batch_emulator, port):
    driver = start(route="gateway")
    early = driver.network.expose(port)
    container = driver.container()
    late, reached = driver.network.expose(port), driver.network.reach(*serve_in(container))
    before = early.address, late.address

    assert early.address[0] == container.node.address
    assert [ask_from(driver, container, address) for address in before] == [b"HELLO"] * 2
    assert ask(reached, b"x" * 5_000_000) == b"X" * 5_000_000

    batch_emulator.cut_endpoints()
    batch_emulator.mend_endpoints()
    until(lambda: ask(reached) == b"HELLO")
    assert (early.address, late.address) == before
    assert ask_from(driver, container, early.address) == b"HELLO"

    late.close()
    reached.close()
    until(lambda: ask(reached) is ask(late.address) is None)
    left_open = driver.network.reach(*early.address)
    driver.close()
    assert ask(left_open) is None
    with pytest.raises(JobEnded):
        driver.network.expose(port)


@pytest.mark.slow
def test_an_exposed_port_follows_the_gateway(start, batch_emulator, port):
    batch_emulator.create_pool(
        "pool", spot=True, dedicated_nodes=2, slots=1, inter_node=True, inbound={"reef": 29300}
    )
    driver = start(route="gateway", pool_id="pool", heartbeat_interval=0.3)
    exposed = driver.network.expose(port)
    spot, dedicated = sorted(driver.containers(2), key=lambda container: not container.node.spot)
    dedicated.release()
    driver.next(Released)

    batch_emulator.remove_node(
        next(task for task in batch_emulator.tasks() if task["id"] == "gateway")["nodeInfo"]["nodeId"]
    )

    until(lambda: exposed.address[0] == dedicated.node.address)
    assert ask_from(driver, spot, exposed.address) == b"HELLO"


def test_a_port_closed_before_the_gateway_came_has_no_address(start, batch_emulator):
    batch_emulator.cut_endpoints()
    exposed = start(route="gateway").network.expose(8786)
    exposed.close()

    with pytest.raises(ReefError, match="it was closed"):
        _ = exposed.address
