"""Puts the emulator together, serves it on loopback, and takes it down again."""

import asyncio
import base64
import contextlib
import secrets
import signal
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web

from reef_azbatch.emulator.batch.admission import Admission
from reef_azbatch.emulator.batch.jobs import Jobs
from reef_azbatch.emulator.batch.pools import Pools
from reef_azbatch.emulator.batch.routes import BatchRoutes
from reef_azbatch.emulator.batch.scheduler import Scheduler
from reef_azbatch.emulator.blob.routes import BlobRoutes
from reef_azbatch.emulator.blob.store import BlobStore
from reef_azbatch.emulator.common.account import Account, EmulatorError
from reef_azbatch.emulator.common.faults import Faults
from reef_azbatch.emulator.common.gate import Gate, Handler, RequestLog
from reef_azbatch.emulator.common.signing import BlobKeys, Entra
from reef_azbatch.emulator.control_routes import ControlRoutes
from reef_azbatch.emulator.janitor import clear_away, start_janitor
from reef_azbatch.emulator.nodes.applications import Applications
from reef_azbatch.emulator.nodes.endpoints import Endpoints
from reef_azbatch.emulator.nodes.metadata import MetadataService
from reef_azbatch.emulator.nodes.model import State
from reef_azbatch.emulator.nodes.processes import Processes
from reef_azbatch.emulator.nodes.relay import Links
from reef_azbatch.emulator.nodes.runs import Runner
from reef_azbatch.emulator.nodes.transfers import Transfers

_BATCH_ACCOUNT = "emulator"
_STORAGE_ACCOUNT = "emulatorstorage"


def serve(
    *, port: int = 0, proxy_links: bool = False, tls: bool = False, on_ready: Callable[[Account], None]
) -> None:
    """Run the emulator until SIGINT, SIGTERM or SIGHUP, then remove its tasks and files.

    Call it on the main thread of a process that does nothing else: it takes every child process for
    one of its tasks. Port 0 picks a free port. `on_ready` is called once it is listening. With
    `tls` it serves https, and clients must trust the account's `ca_file`.

    Raises:
        EmulatorError: The port cannot be used.
    """

    async def until_signalled() -> None:
        stop = stop_on_signals()
        async with running(port=port, proxy_links=proxy_links, keep_container=None, tls=tls) as (account, _):
            on_ready(account)
            await stop.wait()

    asyncio.run(until_signalled())


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


@contextlib.asynccontextmanager
async def running(
    *, port: int, proxy_links: bool, keep_container: str | None, tls: bool = False, eager: bool = False
) -> AsyncIterator[tuple[Account, Path]]:
    """Serve for the length of the block, which is given the account and the temporary folder."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(port))
        root = Path(tempfile.mkdtemp(prefix="reef-azbatch-emulator-")).resolve()
        janitor = stack.enter_context(start_janitor(root, keep_container))
        stack.callback(clear_away, root, keep_container)
        processes = Processes(root, janitor)
        links = Links(enabled=proxy_links)
        stack.callback(links.close)
        endpoints = Endpoints()
        stack.callback(endpoints.close)
        stack.callback(processes.close)

        context, ca_file, plain_listener = None, None, listener
        if tls:
            from reef_azbatch.emulator.certificates import server_context

            ca_file = str(root / "ca.pem")
            context = server_context(Path(ca_file))
            plain_listener = stack.enter_context(_listen(0))  # A node's metadata service is always http.
        scheme = "https" if tls else "http"
        endpoint = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        metadata_url = f"http://127.0.0.1:{plain_listener.getsockname()[1]}"
        storage_key = _new_key()
        connection_string = (
            f"DefaultEndpointsProtocol={scheme};AccountName={_STORAGE_ACCOUNT};AccountKey={storage_key};"
            f"BlobEndpoint={endpoint}/{_STORAGE_ACCOUNT};"
        )
        account = Account(endpoint, _BATCH_ACCOUNT, _new_key(), connection_string, ca_file)
        state = State(allocation_delay=0.0) if eager else State()
        gate = _assemble(state, account, storage_key, metadata_url, root, processes, links, endpoints)
        await _start(stack, gate.handle, listener, context)
        if tls:
            await _start(stack, gate.metadata, plain_listener, None)
        yield account, root


async def _start(
    stack: contextlib.AsyncExitStack,
    handler: Handler,
    listener: socket.socket,
    context: ssl.SSLContext | None,
) -> None:
    server = web.Server(handler, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=0.05)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listener, backlog=1024, ssl_context=context).start()


def _assemble(
    state: State,
    account: Account,
    storage_key: str,
    metadata_url: str,
    root: Path,
    processes: Processes,
    links: Links,
    endpoints: Endpoints,
) -> Gate:
    faults, log = Faults(), RequestLog()
    store = BlobStore(root)
    entra = Entra(account.endpoint, faults)
    keys = BlobKeys(_STORAGE_ACCOUNT, storage_key, entra, https=account.ca_file is not None)
    transfers = Transfers(account.storage_url, keys, store)
    applications = Applications(root)
    admission = Admission(state, transfers, applications)
    runner = Runner(account, metadata_url, root, state, processes, links, transfers, applications)
    scheduler = Scheduler(state, runner)
    pools = Pools(state, scheduler, runner, endpoints)
    jobs = Jobs(state, scheduler, pools, runner, admission)
    metadata = MetadataService(state, entra, faults)
    control = ControlRoutes(
        account, state, pools, jobs, scheduler, runner, store, links, endpoints, metadata, entra, faults, log
    )
    return Gate(
        batch=BatchRoutes(account, state, pools, jobs, admission, entra, faults),
        blob=BlobRoutes(account.storage_url, keys, entra, store),
        blob_prefix=f"/{_STORAGE_ACCOUNT}",
        control=control.handle,
        metadata=metadata.handle,
        faults=faults,
        log=log,
    )


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise EmulatorError(f"{port} is not a port. Give one from 1 to 65535, or 0 for any free one.")
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise EmulatorError(
            f"The emulator cannot listen on port {port}: {error.strerror}. "
            "Choose another port, or 0 for any free one."
        ) from error


def _new_key() -> str:
    return base64.b64encode(secrets.token_bytes(64)).decode()
