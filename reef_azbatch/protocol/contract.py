"""Names and numbers that the driver and the shim must agree on."""

from enum import IntEnum

PROTOCOL_VERSION = 2

SERVICE = "reef_azbatch.Driver"
METHOD = "Attach"
TASK_HEADER = "reef-container"
TOKEN_HEADER = "reef-token"
# Shims check this name instead of the address they dial, which the driver cannot always know.
CERTIFICATE_NAME = "driver.reef-azbatch.invalid"

# gRPC ends the whole stream at a larger frame, so senders keep each message under the lower limit.
MAX_FRAME_BYTES = 32 << 20
MAX_MESSAGE_BYTES = 24 << 20
GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    ("grpc.max_send_message_length", MAX_FRAME_BYTES),
)

# A shim stops reading a process's pipes while this much of its output is not yet credited.
OUTPUT_WINDOW_BYTES = 1 << 20
# Likewise for each direction of a channel. Its data goes in chunks, so that other messages get a turn.
CHANNEL_WINDOW_BYTES = 4 << 20
CHANNEL_CHUNK_BYTES = 256 << 10
# Names two descriptors of the process: a socket for data, and a pipe of tickets.
CHANNEL_VARIABLE = "REEF_CHANNEL"
TICKET_BYTES = 8
MAX_TICKETS = 500  # What the smallest pipe holds.

STDERR_TAIL_BYTES = 4096

MAX_NODES_WITH_INTER_NODE = 100  # Batch's cap on a pool whose nodes reach each other.
# A pool's inbound endpoints with such a name are ours to use. Pools that we make have one, to this port.
GATEWAY_ENDPOINT_PREFIX = "reef"
GATEWAY_PORT = 29222
GATEWAY_USER = "driver"
# Times `orphan_timeout`. The gateway gives up later than the shims, so that they can store their farewells.
GATEWAY_PATIENCE = 1.25


class GatewayVariable:
    """The environment of the gateway's Batch task."""

    HOST_KEY = "REEF_GATEWAY_HOST_KEY"  # base64 of the private key's text
    DRIVER_KEY = "REEF_GATEWAY_DRIVER_KEY"  # The only public key that is admitted.
    PORTS = "REEF_GATEWAY_PORTS"  # Separated by commas; it takes the first that is free.
    PATIENCE = "REEF_GATEWAY_PATIENCE"  # Seconds without a driver, after which it ends the job.


class ShimVariable:
    """The environment of a container's Batch task. Launched processes inherit none of it."""

    PREFIX = "REEF_SHIM_"
    DRIVER = PREFIX + "DRIVER"  # host:port
    LOCATOR = PREFIX + "LOCATOR"  # A link to the blob that says where a gateway has moved to.
    CERTIFICATE = PREFIX + "CERTIFICATE"  # base64 of the PEM text
    TOKEN = PREFIX + "TOKEN"
    CONTAINER_ID = PREFIX + "CONTAINER_ID"
    CONNECT_TIMEOUT = PREFIX + "CONNECT_TIMEOUT"  # seconds
    ORPHAN_TIMEOUT = PREFIX + "ORPHAN_TIMEOUT"  # seconds
    CORES = PREFIX + "CORES"
    MEMORY = PREFIX + "MEMORY"  # bytes
    GPUS = PREFIX + "GPUS"
    NODE_GPUS = PREFIX + "NODE_GPUS"


class ShimExit(IntEnum):
    """Exit codes of a container's task, which is how a shim speaks when it has no link."""

    DONE = 0
    MISCONFIGURED = 70
    DRIVER_UNREACHABLE = 71
    ORPHANED = 72
    DISMISSED = 73


# A preparation task says this when no other node could do better.
APT_REFUSED = "The setting apt names what the node cannot install. Correct it."
