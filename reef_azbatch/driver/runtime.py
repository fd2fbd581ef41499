"""Feeds the state machine, and carries out what it decides."""

import asyncio
import contextlib
from collections.abc import Iterator

from reef_azbatch.core import effects, inputs
from reef_azbatch.core.machine import Machine
from reef_azbatch.driver.background import Background
from reef_azbatch.driver.clock import AwakeClock
from reef_azbatch.driver.event_stream import EventStream
from reef_azbatch.driver.examiner import Examiner
from reef_azbatch.driver.inbox import Inbox
from reef_azbatch.driver.journal import Journal
from reef_azbatch.driver.nodes import NodeDirectory
from reef_azbatch.driver.poller import Poller
from reef_azbatch.driver.pool_watcher import PoolWatcher
from reef_azbatch.driver.process import Process
from reef_azbatch.driver.publisher import Publisher
from reef_azbatch.driver.shims import Shims
from reef_azbatch.driver.stager import StagedLaunch, Stager
from reef_azbatch.driver.task_keeper import TaskKeeper
from reef_azbatch.errors import LaunchError


class Runtime:
    def __init__(
        self,
        machine: Machine,
        clock: AwakeClock,
        inbox: Inbox,
        background: Background,
        stream: EventStream,
        publisher: Publisher,
        shims: Shims,
        stager: Stager,
        tasks: TaskKeeper,
        poller: Poller,
        pool: PoolWatcher,
        nodes: NodeDirectory,
        examiner: Examiner,
        journal: Journal,
    ) -> None:
        self._journal = journal
        self._machine = machine
        self._clock = clock
        self._inbox = inbox
        self._background = background
        self._stream = stream
        self._publisher = publisher
        self._shims = shims
        self._stager = stager
        self._tasks = tasks
        self._poller = poller
        self._pool = pool
        self._nodes = nodes
        self._examiner = examiner
        self._staged: dict[str, StagedLaunch] = {}
        self._ended = asyncio.Event()

    async def run(self) -> None:
        """Returns once every container has had its last event."""
        self._inbox.connect(self._handle)
        loops = (
            self._tick(),
            self._poller.run(),
            self._pool.run(),
            self._nodes.run(),
            self._stage_job_files(),
        )
        running = [self._background.spawn(loop) for loop in loops]
        try:
            await self._ended.wait()
        finally:
            for task in running:
                task.cancel()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._clock.tick)
            self._inbox.tell(inputs.Ticked())

    def _handle(self, happened: inputs.Input) -> None:
        try:
            self._journal.note_input(happened)
            now = self._clock.now()
            pause = self._clock.take_pause()
            for item in (inputs.DriverPaused(pause), happened) if pause else (happened,):
                for effect in self._machine.handle(item, now):
                    self._carry_out(effect)
        except Exception as error:
            if isinstance(happened, inputs.Aborted):
                self._ended.set()  # Even the way out is broken; the job must end all the same.
            else:
                self._background.abort(error)

    def _carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Emit(event):
                self._publisher.publish(event)
            case effects.AddTask(task_id):
                self._tasks.add(task_id)
                self._pool.containers_requested()
            case effects.TerminateTask(task_id):
                self._tasks.terminate(task_id)
            case effects.FindNode(container_id, node_id):
                self._nodes.find(container_id, node_id)
            case effects.Enrol(containers, task_ids, nodes):
                for rank, container in enumerate(containers):
                    container._enrol(task_ids[rank], rank, nodes)
            case effects.Examine(container_id, node_id):
                self._background.spawn(self._examiner.examine(container_id, node_id))
            case effects.PollNow():
                self._poller.poll_now()
            case effects.Stage(process):
                self._background.spawn(self._stage(process))
            case effects.Welcome(container_id, incarnation):
                self._shims[container_id].welcome(incarnation)
            case effects.Dismiss(container_id, reason):
                self._shims.dismiss(container_id, reason)
            case effects.SendLaunch(container_id, process):
                self._shims[container_id].launch(process, self._staged[process.id])
            case effects.SendStop(container_id, process_id, grace):
                self._shims[container_id].stop(process_id, grace)
            case effects.SendSignal(container_id, process_id, signal):
                self._shims[container_id].signal(process_id, signal)
            case effects.SendRelease(container_id, grace):
                self._shims[container_id].release(grace)
            case effects.RefuseRequests(error):
                self._stream.refuse_requests(error)
            case effects.EndJob():
                self._ended.set()

    async def _stage(self, process: Process) -> None:
        try:
            with _failing_only_the_launch():
                self._staged[process.id] = await self._stager.stage(process)
        except LaunchError as error:
            self._inbox.tell(inputs.Staged(process.container.id, process.id, error))
        else:
            self._inbox.tell(inputs.Staged(process.container.id, process.id))
            del self._staged[process.id]

    async def _stage_job_files(self) -> None:
        """Upload while the nodes start. After a failure each launch tries again, and reports it."""
        with contextlib.suppress(LaunchError), _failing_only_the_launch():
            await self._stager.job_inputs()


@contextlib.contextmanager
def _failing_only_the_launch() -> Iterator[None]:
    """Staging handles the user's arguments and files, and changes no state, so the job can always go on."""
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        # Not its repr, which may quote an argument.
        raise LaunchError(
            f"The launch could not be prepared ({type(error).__name__}: {error}). Check its arguments and "
            "the names of its files."
        ) from error
