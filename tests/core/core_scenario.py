"""The state machine with a clock of its own, and shortcuts to the states that tests start from."""

import math
from dataclasses import dataclass

from reef_azbatch.core import inputs
from reef_azbatch.core.effects import Emit
from reef_azbatch.core.machine import Machine
from reef_azbatch.core.notices import Node
from reef_azbatch.core.sizes import PoolShape, Size
from reef_azbatch.core.state import Rules
from reef_azbatch.core.views import Evidence, JobState, JobView
from reef_azbatch.units import GIB

POOL = PoolShape("pool 'test'", "Standard_D4s_v5", Size(4, 16 * GIB, 0), slots_per_node=4)
RULES = Rules(
    pool=POOL,
    poll_interval=5,
    shim_timeout=30,
    connect_timeout=45,
    startup_timeout=60,
    orphan_timeout=300,
    stop_grace=10,
    release_timeout=50,
)
DRIVER_ADDRESS = "127.0.0.1:7000"
ACTIVE = JobView(JobState.ACTIVE)


@dataclass(frozen=True)
class Handle:
    """Stands for a container or a process, of which the core reads only the id."""

    id: str


def node(node_id):
    return Node(node_id, "127.0.0.1", POOL.vm_size, 4, 16 * GIB, 0, spot=True)


class Scenario:
    """Each step returns the effects that it caused."""

    def __init__(self, rules=RULES):
        self.machine = Machine(rules)
        self.now = 0.0
        self.history = []
        self.tell(inputs.RouteChanged(DRIVER_ADDRESS))

    def tell(self, happened):
        effects = self.machine.handle(happened, self.now)
        self.history += effects
        return effects

    def effects(self, kind):
        return [effect for effect in self.history if isinstance(effect, kind)]

    def events(self, kind=object):
        return [effect.event for effect in self.effects(Emit) if isinstance(effect.event, kind)]

    def advance(self, seconds, heard=()):
        """Tick every second, with a heartbeat from each container in `heard`."""
        effects = []
        for _ in range(seconds):
            self.now += 1
            for container in heard:
                effects += self.tell(inputs.ShimHeard(container.id))
            effects += self.tell(inputs.Ticked())
        return effects

    def request(self, name="c1", *, cores=1, timeout=math.inf, idle_timeout=math.inf, added=True):
        share = self.machine.state.rules.pool.share(cores, None, 0)
        self.tell(inputs.Requested((Handle(name),), share, timeout, idle_timeout))
        if added:
            self.tell(inputs.TaskAdded(name))
        return Handle(name)

    def allocated(self, name="c1", *, node_id="n1", **request):
        container = self.request(name, **request)
        self.tell(inputs.ShimOnline(name, "first", node_id))
        self.tell(inputs.NodeFound(name, node(node_id)))
        return container

    def launch(self, container, name="p1"):
        self.tell(inputs.LaunchAsked(container.id, Handle(name)))
        self.tell(inputs.Staged(container.id, name))
        return Handle(name)

    def poll(self, *tasks, job=ACTIVE, began_at=None):
        self.now += 0.125
        return self.tell(inputs.Polled(self.now if began_at is None else began_at, job, tasks))

    def examined(self, container, **evidence):
        return self.tell(inputs.Examined(container.id, Evidence(**evidence)))
