"""The state machine and real links, amid models of the user, the shims, the network and Batch.

Nothing moves by itself: frames and answers wait in queues until a test delivers them. The rules
that must always hold are asserted where effects are carried out, from the model's own records.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from core_scenario import ACTIVE, DRIVER_ADDRESS, POOL, RULES, P, node

from reef_azbatch.core import effects, inputs
from reef_azbatch.core import notices as events
from reef_azbatch.core.machine import Machine
from reef_azbatch.core.state import PoolTerms
from reef_azbatch.core.views import Evidence, TaskState, TaskView
from reef_azbatch.errors import AllocationError, AllocationTimeout, LaunchError
from reef_azbatch.protocol import shim_pb2 as wire
from reef_azbatch.protocol.contract import ShimExit
from reef_azbatch.protocol.link import Link

ALLOCATION_TIMEOUT = 120
IDLE_TIMEOUT = 100
STEP_SECONDS = 10
UNFINISHED = (TaskState.QUEUED, TaskState.RUNNING)


class End:
    """One end of a link, with a record of all that it has sent and received."""

    def __init__(self):
        self.link = Link()
        self.sent = []
        self.got = []

    def send(self, **body):
        self.sent.append(wire.Message(**body))
        self.link.send(self.sent[-1])

    def receive(self, frame, peer):
        fresh = list(self.link.receive(frame))
        assert fresh == peer.sent[len(self.got) : len(self.got) + len(fresh)], "not once and in order"
        self.got += fresh
        return fresh


@dataclass
class Stream:
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)
    greeted: bool = False  # Whether the shim has read the driver's first frame.


class Shim(End):
    def __init__(self, container, incarnation, node_id):
        super().__init__()
        self.container = container
        self.incarnation = incarnation
        self.node_id = node_id
        self.stream = None
        self.alive = True
        self.frozen = False
        self.wedged = False  # It keeps its heartbeat, but its processes never end.
        self.running = []
        self.releasing = False
        self.said_goodbye = False
        self.farewell = None

    @property
    def awake(self):
        return self.alive and not self.frozen

    def obey(self, message):
        match message.WhichOneof("body"):
            case "launch":
                assert not self.releasing, "a launch followed the release"
                self.running.append(message.launch.process_id)
                self.send(started=wire.Started(process_id=message.launch.process_id))
            case "stop" if message.stop.process_id in self.running:
                self.finish(message.stop.process_id)
            case "release":
                assert not self.releasing, "released twice"
                self.releasing = True
                self.finish_all()

    def finish(self, process_id):
        if not self.wedged:
            self.running.remove(process_id)
            self.send(exited=wire.Exited(process_id=process_id))

    def finish_all(self):
        for process_id in list(self.running):
            self.finish(process_id)
        if self.releasing and not self.running and not self.said_goodbye:
            self.said_goodbye = True
            self.send(goodbye=wire.Goodbye())


class Container(End):
    """The driver's end of the link, the Batch task, and what the user has been told."""

    def __init__(self, name, now, gang=()):
        super().__init__()
        self.id = self.name = name  # The task's id, and the one that the user first knew.
        self.gang = gang  # The names of all its members.
        self.asked_for = False  # Whether the driver has wanted its task added.
        self.requested_at = now
        self.views = []  # Each state that the task has been in.
        self.run = None  # The shim that Batch counts as the task's.
        self.shim = None  # The shim that the driver has welcomed.
        self.stream = None
        self.heard_at = math.inf  # Or, before any shim was welcomed, when the task first ran.
        self.release_sent_at = math.inf
        self.give_back_asked = False
        self.busy_at = now
        self.harmed = False  # Whether anything has happened that would excuse its loss.
        self.allocated = False
        self.dismissed = False
        self.final = None
        self.open_processes = []

    @property
    def task_state(self):
        return self.views[-1].state if self.views else None


class World:
    def __init__(self):
        self.machine = Machine(RULES, {P: PoolTerms(POOL)})
        self.machine.handle(inputs.RouteChanged(DRIVER_ADDRESS), 0)
        self.now = 0.0
        self.serial = itertools.count(1)
        self.containers = {}  # By task, with those of gang members that were replaced.
        self.latest = {}  # By name.
        self.shims = []
        self.answers = []  # Calls under way. Each takes `fail`, which only some can do.
        self.polls = []
        self.job = ACTIVE
        self.pool_stuck = False
        self.closed = self.refused = False
        self.doomed = False  # Whether something has happened that excuses every loss.
        self.ended = self.finished = False
        self.untold = []  # What has happened, and the user has not heard yet.
        self.collecting = {}
        self.processes = {}
        self.launches_sent = set()
        self.started = set()
        self.exits_heard = set()

    def live(self):
        return [c for c in self.containers.values() if not c.dismissed and not c.final]

    def awake_shims(self):
        return [shim for shim in self.shims if shim.awake]

    def tasks(self, *states):
        return [container for container in self.containers.values() if container.task_state in states]

    # The driver.

    def tell(self, happened):
        for effect in self.machine.handle(happened, self.now):
            self.carry_out(effect)
        forming = {c.gang for c in self.live() if c.gang and c.asked_for and not c.allocated}
        assert len(forming) <= 1, "two gangs hold part of the pool each"
        for gang in {c.gang for c in self.latest.values() if c.gang}:
            members = [self.latest[name] for name in gang]
            assert len({c.allocated for c in members}) == 1, "part of a gang was allocated"
            assert members[0].allocated or len({type(c.final) for c in members}) == 1, "part of a gang ended"

    def mates(self, container):
        """Those whose fate it shares, itself included."""
        forming = container.gang and not container.allocated
        return [self.latest[name] for name in container.gang] if forming else [container]

    def replace(self, task_id):
        old = self.latest[task_id.partition("-")[0]]
        assert old.gang
        assert old.dismissed, "a member has two tasks"
        assert not old.allocated
        assert not old.final
        old.final = "replaced"
        new = self.containers[task_id] = self.latest[old.name] = Container(
            old.name, old.requested_at, old.gang
        )
        new.id = task_id

    def check_ranks(self, container, allocated):
        node_ids = [node.id for node in allocated.peers]
        members = [self.latest[name] for name in container.gang]
        assert all(c.shim and not c.dismissed for c in members), "a member is not online"
        assert sorted(node_ids) == sorted(c.shim.node_id for c in members)
        assert node_ids == sorted(node_ids, key=node_ids.index), "ranks on one node are not adjacent"
        assert node_ids[allocated.rank] == container.shim.node_id

    def addressed(self, container_id):
        container = self.containers[container_id]
        assert not container.dismissed, "an effect addresses a dismissed shim"
        return container

    def carry_out(self, effect):
        match effect:
            case effects.Record(event):
                self.observe(event)
            case effects.Tell(event):
                self.hear(event)
            case effects.AddTask(_, task_id, container_id):
                assert task_id.partition("-")[0] == container_id
                assert not self.ended
                if task_id not in self.containers:
                    self.replace(task_id)
                assert not self.containers[task_id].asked_for, "a task's id served twice"
                self.containers[task_id].asked_for = True
                self.answers.append(partial(self.add_task, self.containers[task_id]))
            case effects.TerminateTask(_, task_id):
                container = self.containers[task_id]
                assert container.dismissed, "the task of a live container was terminated"
                assert container.views, "a task was terminated before it existed"
                self.answers.append(lambda fail: self.end_task(container, failure_code="TaskEnded"))
            case effects.FindNode(_, container_id, node_id):
                self.answer(inputs.NodeFound(container_id, node(node_id)))
            case effects.Examine(_, container_id):
                self.answers.append(partial(self.examine, self.containers[container_id]))
            case effects.ReadFarewell(task_id):
                self.answers.append(partial(self.read_farewell, self.containers[task_id]))
            case effects.Collect(container_id, process_id, exit):
                self.collecting[process_id] = container_id
                self.answers.append(partial(self.collect, container_id, process_id, exit))
            case effects.Stage(container_id, process_id):
                self.answers.append(partial(self.stage, container_id, process_id))
            case effects.Welcome(container_id, incarnation):
                self.welcome(self.addressed(container_id), incarnation)
            case effects.Dismiss(container_id, _):
                self.containers[container_id].dismissed = True
            case effects.SendLaunch(container_id, process_id):
                container = self.addressed(container_id)
                assert process_id in container.open_processes, "launched after its last event"
                assert process_id not in self.launches_sent, "launched twice"
                self.launches_sent.add(process_id)
                container.send(launch=wire.Launch(process_id=process_id))
            case effects.SendStop(container_id, process_id, _):
                assert process_id in self.launches_sent
                self.addressed(container_id).send(stop=wire.Stop(process_id=process_id))
            case effects.SendSignal(container_id, process_id, name):
                assert process_id in self.launches_sent
                self.addressed(container_id).send(signal=wire.Signal(process_id=process_id, name=name))
            case effects.SendRelease(container_id, _):
                container = self.addressed(container_id)
                idle = not container.open_processes and self.now - container.busy_at >= IDLE_TIMEOUT
                assert container.give_back_asked or self.closed or idle, "released while in use"
                container.release_sent_at = self.now
                container.send(release=wire.Release())
            case effects.RefuseRequests():
                assert self.doomed
                self.refused = True
            case effects.EndJob():
                assert not self.ended
                assert self.closed or self.doomed
                assert all(container.final for container in self.containers.values())
                self.ended = True
            case effects.Finish():
                assert self.ended
                assert not self.untold
                self.finished = True

    def answer(self, happened):
        self.answers.append(lambda fail: self.tell(happened))

    def stage(self, container_id, process_id, fail):
        self.tell(
            inputs.Staged(container_id, process_id, LaunchError("The upload failed.") if fail else "launch")
        )

    def collect(self, container_id, process_id, exit, fail):
        del self.collecting[process_id]
        self.tell(inputs.Collected(container_id, process_id, exit))

    def examine(self, container, fail):
        self.answer(
            inputs.Examined(container.id, Evidence() if fail else Evidence(container.views[-1], self.job))
        )

    def read_farewell(self, container, fail):
        if container.shim.farewell:
            self.driver_receives(container, container.shim.farewell)
        self.tell(inputs.FarewellRead(container.id))

    # The user.

    def request(self, count, *, gang=False):
        names = [f"c{next(self.serial)}" for _ in range(count)]
        fresh = {name: Container(name, self.now, tuple(names) if gang else ()) for name in names}
        self.containers |= fresh
        self.latest |= fresh
        share, seed = POOL.share(1, None, 0), next(self.serial) if gang else None
        self.tell(inputs.Requested(P, tuple(names), share, ALLOCATION_TIMEOUT, IDLE_TIMEOUT, seed))

    def launch(self, container):
        process_id = f"p{next(self.serial)}"
        self.processes[process_id] = container
        container.open_processes.append(process_id)
        self.tell(inputs.LaunchAsked(container.name, process_id))

    def close(self):
        self.closed = True
        self.tell(inputs.CloseAsked())

    def hear(self, event):
        self.untold.remove(repr(event))
        if isinstance(event, events.Exited):
            assert event.process_id not in self.collecting, "an exit was told before its output had come"
        elif isinstance(event, events.LastNotice):
            assert event.container_id not in self.collecting.values(), "output follows a container's end"
            assert not any(f"container_id={event.container_id!r}" in other for other in self.untold)
            if self.refused and isinstance(event, events.Lost):
                assert not self.collecting, "a loss was told before finished work"

    def observe(self, event):
        self.untold.append(repr(event))
        if isinstance(event, events.Waiting):
            assert event.count == sum(not c.allocated and not c.final for c in self.latest.values()) > 0
            return
        container = self.latest[event.container_id]
        assert container.final is None, f"{event} follows {container.final}"
        match event:
            case events.Allocated():
                assert not container.allocated
                assert event.node.id == container.shim.node_id
                if container.gang:
                    self.check_ranks(container, event)
                container.allocated = True
                container.busy_at = self.now
            case events.EvictionNotice():
                assert container.allocated
            case events.Started(process_id=process_id):
                assert process_id in container.open_processes
                assert process_id not in self.started
                self.started.add(process_id)
            case events.Exited(process_id=process_id) | events.LaunchFailed(process_id=process_id):
                assert process_id in container.open_processes, "a second last event for a process"
                assert (process_id in self.started) == isinstance(event, events.Exited)
                assert (process_id in self.launches_sent) == isinstance(event, events.Exited)
                container.open_processes.remove(process_id)
                container.busy_at = self.now
            case _:
                self.observe_final(container, event)

    def observe_final(self, container, event):
        container.final = event
        excused = any(c.harmed for c in self.mates(container)) or self.doomed
        listed = []
        match event:
            case events.Lost():
                assert container.allocated
                assert excused, f"a healthy container was lost: {event}"
                listed = list(event.process_ids)
                assert not self.exits_heard.intersection(listed), "finished work was reported lost"
            case events.AllocationFailed(error=error):
                assert not container.allocated
                overdue = self.now - container.requested_at >= ALLOCATION_TIMEOUT
                assert overdue if isinstance(error, AllocationTimeout) else excused
            case events.Released(idle=idle):
                assert any(c.give_back_asked for c in self.mates(container)) or self.closed or idle
                if container.allocated and not excused:
                    assert container.got == container.shim.sent, "released before the shim's last words"
        assert listed == container.open_processes, "a process has no last event"
        container.open_processes = []

    # The network.

    def dial(self, shim):
        """Open a new stream. The driver may not have noticed that the old one is dead."""
        shim.stream = Stream()
        if not shim.container.dismissed:
            self.tell(inputs.ShimOnline(shim.container.id, shim.incarnation, shim.node_id))

    def welcome(self, container, incarnation):
        shim = next(shim for shim in self.shims if shim.incarnation == incarnation)
        assert container.shim in (None, shim), "the token served a second shim"
        container.shim, container.stream, container.heard_at = shim, shim.stream, self.now
        container.link.resume(wire.Frame(received=shim.link.received))
        shim.stream.down.append(wire.Frame(received=container.link.received))

    def drop(self, shim, *, noticed=True):
        stream, shim.stream = shim.stream, None
        if noticed and stream and shim.container.stream is stream:
            shim.container.stream = None
            self.tell(inputs.StreamDropped(shim.container.id))

    def write(self, container, *, heartbeat=False):
        """Both ends put what they have on the wire."""
        stream, shim = container.stream, container.shim
        if stream is None:
            return
        if not container.dismissed and container.link.has_frame:
            stream.down.append(container.link.next_frame())
        if shim.awake and shim.stream is stream and stream.greeted and (heartbeat or shim.link.has_frame):
            stream.up.append(shim.link.next_frame())

    def deliver_down(self, shim):
        stream = shim.stream
        if not (shim.awake and stream and stream.down):
            return False
        frame = stream.down.popleft()
        if stream.greeted:
            for message in shim.receive(frame, shim.container):
                shim.obey(message)
        else:
            stream.greeted = True
            shim.link.resume(frame)
        return True

    def deliver_up(self, container):
        if container.dismissed or not (container.stream and container.stream.up):
            return False
        container.heard_at = self.now
        self.tell(inputs.ShimHeard(container.id))
        self.driver_receives(container, container.stream.up.popleft())
        return True

    def driver_receives(self, container, frame):
        for message in container.receive(frame, container.shim):
            if container.dismissed:
                return
            match message.WhichOneof("body"):
                case "started":
                    self.tell(inputs.ProcessStarted(container.id, message.started.process_id, 1))
                case "exited":
                    self.exits_heard.add(message.exited.process_id)
                    self.tell(inputs.ProcessExited(container.id, message.exited.process_id, events.Exit(0)))
                case "eviction_notice":
                    self.tell(inputs.EvictionAnnounced(container.id, 30))
                case "goodbye":
                    self.tell(inputs.ShimSaidGoodbye(container.id))

    # Batch.

    def move_task(self, container, state, **details):
        ran_before = container.task_state is TaskState.RUNNING
        changed_at = 0 if state is TaskState.DELETED else next(self.serial)
        container.views.append(TaskView(container.id, state, changed_at, ran_before, **details))

    def add_task(self, container, fail):
        if fail or self.job.is_over:
            container.harmed = True
            self.answer(inputs.TaskRejected(container.id, AllocationError("Batch refused.")))
        else:
            self.move_task(container, TaskState.QUEUED)
            self.answer(inputs.TaskAdded(container.id))

    def start_task(self, container):
        if self.job.is_over:
            return
        number = next(self.serial)
        container.run = Shim(container, f"i{number}", f"n{number % 2}")
        container.heard_at = min(container.heard_at, self.now)
        self.shims.append(container.run)
        self.move_task(container, TaskState.RUNNING, node_id=container.run.node_id)

    def kill(self, shim, *, noticed=True):
        if shim:
            shim.alive = False
            self.drop(shim, noticed=noticed)

    def end_task(self, container, state=TaskState.COMPLETED, **details):
        if container.task_state in UNFINISHED:
            self.move_task(container, state, **details)
            self.kill(container.run)

    def exit_shim(self, shim, code):
        if shim is shim.container.run:
            self.end_task(shim.container, exit_code=code)
        self.kill(shim)

    def requeue(self, container):
        """The shim is left as it is."""
        container.harmed = True
        container.run = None
        self.move_task(container, TaskState.QUEUED)

    def end_job(self, job):
        """Queued tasks stay queued for ever."""
        self.doomed = True
        self.job = job
        for container in self.tasks(TaskState.RUNNING):
            self.end_task(container, failure_code="TaskEnded")

    def begin_poll(self, *, lagging=False, missing=None):
        """A lagging poll shows running tasks as they were when first queued."""
        views = [
            container.views[0 if lagging and container.task_state is TaskState.RUNNING else -1]
            for container in self.containers.values()
            if container.views and container is not missing
        ]
        self.polls.append(inputs.Polled(P, self.now, self.job, tuple(views)))

    # Time.

    def pause_driver(self, seconds):
        for shim in self.awake_shims():
            if seconds >= RULES.orphan_timeout:
                self.doomed = True
                shim.farewell = shim.link.unacknowledged()
                self.exit_shim(shim, ShimExit.ORPHANED)
            elif seconds >= RULES.shim_timeout:
                self.drop(shim, noticed=False)
        if seconds >= RULES.shim_timeout:
            for container in self.live():
                if container.shim:
                    container.heard_at = self.now
        self.tell(inputs.DriverPaused(seconds))

    def tick(self, seconds):
        self.now += seconds
        for container in self.live():
            patience = RULES.shim_timeout if container.shim else RULES.startup_timeout
            container.harmed |= self.now - container.heard_at >= patience
            container.harmed |= self.now - container.release_sent_at >= RULES.release_timeout
        self.tell(inputs.Ticked())

    def settle(self):
        """Deliver everything that is under way, and all that follows from it."""
        heartbeat = busy = True
        while busy:
            busy = False
            while self.answers:
                self.answers.pop(0)(fail=False)
            for container in [] if self.pool_stuck else self.tasks(TaskState.QUEUED):
                self.start_task(container)
            for shim in self.awake_shims():
                if shim.container.dismissed:
                    self.exit_shim(shim, ShimExit.DONE if shim.said_goodbye else ShimExit.DISMISSED)
                elif shim.stream is None:
                    self.dial(shim)
                while self.deliver_down(shim):
                    busy = True
            for container in self.live():
                self.write(container, heartbeat=heartbeat)
                while self.deliver_up(container):
                    busy = True
                busy |= container.stream is not None and container.link.has_frame
            busy |= heartbeat or bool(self.answers)
            heartbeat = False

    def run(self, seconds):
        """Let time pass with no new fault."""
        for _ in range(seconds // STEP_SECONDS):
            self.settle()
            self.tick(STEP_SECONDS)
            self.begin_poll()
            while self.polls:
                self.tell(self.polls.pop(0))
        self.settle()
