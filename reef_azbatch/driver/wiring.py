"""The one `injector` module that puts the driver together. Users' modules override its bindings."""

import asyncio

from injector import Binder, Module, inject, singleton

from reef_azbatch.cloud.batch import Batch
from reef_azbatch.cloud.blobs import Blobs
from reef_azbatch.cloud.credentials import Tokens
from reef_azbatch.cloud.jobs import JobIdentity, Jobs
from reef_azbatch.cloud.placement import Head
from reef_azbatch.cloud.pools import Pools
from reef_azbatch.cloud.tasks import Tasks
from reef_azbatch.core.machine import Machine
from reef_azbatch.driver.background import Background
from reef_azbatch.driver.bootstrap import Bootstrap
from reef_azbatch.driver.certificate import Certificate
from reef_azbatch.driver.clock import AwakeClock
from reef_azbatch.driver.collected_notes import CollectedNotes
from reef_azbatch.driver.collector import Collector
from reef_azbatch.driver.event_stream import EventStream
from reef_azbatch.driver.examiner import Examiner
from reef_azbatch.driver.inbox import Inbox
from reef_azbatch.driver.job_keeper import JobKeeper
from reef_azbatch.driver.journal import Journal
from reef_azbatch.driver.nodes import NodeDirectory
from reef_azbatch.driver.output_router import OutputRouter
from reef_azbatch.driver.poller import Poller
from reef_azbatch.driver.pool_scaler import PoolScaler
from reef_azbatch.driver.pool_watcher import PoolWatcher
from reef_azbatch.driver.publisher import Publisher
from reef_azbatch.driver.routes import InPoolRoute, Route, choose_head
from reef_azbatch.driver.runtime import Runtime
from reef_azbatch.driver.server import ShimServer
from reef_azbatch.driver.shim_task import ShimTask
from reef_azbatch.driver.shims import Shims
from reef_azbatch.driver.stager import JobFiles, Stager
from reef_azbatch.driver.task_keeper import TaskKeeper
from reef_azbatch.settings import Settings

# One of each for a job, made from the types of its constructor's arguments.
PARTS = (
    AwakeClock,
    Background,
    Batch,
    Blobs,
    Bootstrap,
    Certificate,
    CollectedNotes,
    Collector,
    Examiner,
    Inbox,
    JobKeeper,
    Jobs,
    Journal,
    Machine,
    NodeDirectory,
    OutputRouter,
    Poller,
    Pools,
    PoolScaler,
    PoolWatcher,
    Publisher,
    Runtime,
    Shims,
    ShimServer,
    ShimTask,
    Stager,
    TaskKeeper,
    Tasks,
    Tokens,
)


class DriverModule(Module):
    """`Placement` and `Rules` are bound later, once Batch has been asked."""

    def __init__(self, settings: Settings, job_files: JobFiles, stream: EventStream) -> None:
        identity = JobIdentity(settings.in_job) if settings.in_job else JobIdentity()
        self._given = (settings, job_files, stream, identity)
        self._head = choose_head(settings)

    def configure(self, binder: Binder) -> None:
        for value in self._given:
            binder.bind(type(value), to=value)
        binder.bind(asyncio.AbstractEventLoop, to=asyncio.get_running_loop())  # type: ignore[type-abstract]
        for part in PARTS:
            binder.bind(part, to=inject(part), scope=singleton)
        binder.bind(Route, to=inject(self._route()), scope=singleton)

    def _route(self) -> type[Route]:
        if self._head is Head.GATEWAY:
            from reef_azbatch.driver.gateway import GatewayRoute  # asyncssh is slow to import.

            return GatewayRoute
        return InPoolRoute if self._head is Head.DRIVER else Route
