"""A job from start to end: what is set up, in which order, and what is undone whatever happens."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from injector import Injector, Module

from reef_azbatch.cloud.batch import Batch
from reef_azbatch.cloud.blobs import Blobs
from reef_azbatch.cloud.credentials import Tokens
from reef_azbatch.cloud.jobs import JobIdentity
from reef_azbatch.cloud.placement import Head, Placement, choose_placement
from reef_azbatch.cloud.pools import Pools
from reef_azbatch.core.inputs import Aborted, CloseAsked
from reef_azbatch.core.state import Rules
from reef_azbatch.driver.background import Background, first_of, wait_until
from reef_azbatch.driver.bootstrap import Bootstrap
from reef_azbatch.driver.collector import Collector
from reef_azbatch.driver.event_stream import EventStream
from reef_azbatch.driver.inbox import Inbox
from reef_azbatch.driver.job_keeper import JobKeeper
from reef_azbatch.driver.journal import Journal
from reef_azbatch.driver.network import Network
from reef_azbatch.driver.output_router import OutputRouter
from reef_azbatch.driver.publisher import Publisher
from reef_azbatch.driver.routes import Route, choose_head
from reef_azbatch.driver.runtime import Runtime
from reef_azbatch.driver.server import ShimServer
from reef_azbatch.driver.stager import JobFiles, Stager
from reef_azbatch.driver.task_keeper import TaskKeeper
from reef_azbatch.driver.wiring import DriverModule
from reef_azbatch.errors import SettingsError
from reef_azbatch.settings import Settings

# How long queued tasks may take to be terminated before the job is ended over their heads.
SETTLE_SECONDS = 5.0


@dataclass(frozen=True)
class OpenJob:
    id: str
    placement: Placement
    inbox: Inbox
    network: Network
    blob_versions: Callable[[], Future[dict[str, str]]]  # For any thread.


async def run_job(
    settings: Settings,
    job_files: JobFiles,
    stream: EventStream,
    modules: Sequence[Module | Callable[..., None]],
    on_open: Callable[[OpenJob], None],
    close: asyncio.Event,
    abort: asyncio.Event,
) -> None:
    """Run until the job ends: by itself, in good order after `close`, or at once after `abort`."""
    parts = Injector([DriverModule(settings, job_files, stream), *modules], auto_bind=False)
    async with contextlib.AsyncExitStack() as stack:
        opening = asyncio.create_task(_open(parts, stack))
        closing = asyncio.create_task(close.wait())
        await first_of(opening, closing)
        closing.cancel()
        if opening.cancel():
            await asyncio.wait([opening])
            return
        on_open(opening.result())
        background = parts.get(Background)
        background.spawn(_obey(parts, close, abort))
        await parts.get(Runtime).run()
        await parts.get(TaskKeeper).settle(0 if abort.is_set() else SETTLE_SECONDS)


async def _open(parts: Injector, stack: contextlib.AsyncExitStack) -> OpenJob:
    settings, background = parts.get(Settings), parts.get(Background)
    stack.push_async_callback(parts.get(Tokens).close)
    blobs = parts.get(Blobs)
    stack.push_async_callback(blobs.close)
    batch = parts.get(Batch)
    stack.push_async_callback(batch.close)
    stack.push_async_callback(background.close)
    stack.callback(parts.get(OutputRouter).close)

    head = choose_head(settings)
    await blobs.prepare(patience=settings.service_timeout)
    background.spawn(blobs.signer.keep_fresh())
    await parts.get(Bootstrap).prepare()
    placement = await choose_placement(settings, batch, parts.get(Pools), head)
    parts.binder.bind(Placement, to=placement)
    parts.binder.bind(Rules, to=_rules(settings, placement))
    journal = parts.get(Journal)
    journal.open()
    stack.push_async_callback(journal.close)
    route, server = parts.get(Route), parts.get(ShimServer)
    stack.push_async_callback(route.close)
    stack.push_async_callback(server.close)
    address = await server.start(await _only_address(parts, head))

    # Undone in reverse: the bill stops first, and outputs go on downloading meanwhile.
    stack.push_async_callback(parts.get(Publisher).drain)
    job = parts.get(JobKeeper)
    stack.push_async_callback(job.end)
    await job.start(route.head_command())

    async def keep_route() -> None:
        await job.created.wait()
        await route.keep(address)

    stack.callback(background.spawn(keep_route()).cancel)
    network = Network(server.host, server.public_host, route.tunnels, inter_node=placement.inter_node)
    stager, loop = parts.get(Stager), asyncio.get_running_loop()
    return OpenJob(
        parts.get(JobIdentity).id,
        placement,
        parts.get(Inbox),
        network,
        lambda: asyncio.run_coroutine_threadsafe(stager.blob_versions(), loop),
    )


async def _only_address(parts: Injector, head: Head | None) -> str | None:
    """Where the server listens when that is not the user's choice."""
    if head is not Head.DRIVER:
        return "127.0.0.1" if head is Head.GATEWAY else None
    if "AZ_BATCH_NODE_ID" not in os.environ:
        raise SettingsError("in_job is for a driver that `reef-azbatch submit` started. Remove that setting.")
    return (
        await parts.get(Pools).node(os.environ["AZ_BATCH_POOL_ID"], os.environ["AZ_BATCH_NODE_ID"])
    ).address


def _rules(settings: Settings, placement: Placement) -> Rules:
    return Rules(
        pool=placement.shape,
        poll_interval=settings.poll_interval,
        shim_timeout=settings.shim_timeout,
        connect_timeout=settings.connect_timeout,
        startup_timeout=settings.startup_timeout,
        orphan_timeout=settings.orphan_timeout,
        stop_grace=settings.stop_grace,
        has_head=placement.head is not None,
    )


async def _obey(parts: Injector, close: asyncio.Event, abort: asyncio.Event) -> None:
    inbox, router = parts.get(Inbox), parts.get(OutputRouter)
    await close.wait()
    inbox.tell(CloseAsked())
    # An `on_output` that never returns must not keep `close` from returning.
    patience = max(parts.get(Settings).stop_grace, SETTLE_SECONDS)
    while not await wait_until(abort, patience / 10):
        if router.stuck_for() > patience:
            router.close()
    inbox.tell(Aborted())
    parts.get(Collector).give_up()
    router.close()
