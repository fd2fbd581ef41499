"""Moves tasks between their job's queue and the nodes' slots.

    active ──▶ preparing ──▶ running ──▶ completed
      ▲────────────┴────────────┘  (requeued)

Nothing polls. Whatever frees a slot or queues a task calls `wake`, and one pass then places what fits.
"""

import asyncio
from collections.abc import Callable

from reef_azbatch.emulator.common.errors import failure
from reef_azbatch.emulator.common.times import now, seconds_in
from reef_azbatch.emulator.nodes.model import Execution, Job, Node, Pool, Preparation, State, Task
from reef_azbatch.emulator.nodes.runs import Run, Runner

ENDED_BY_USER = failure("TaskEnded", "Task Was Ended by User Request")
_STARTS_PER_PASS = 8  # Starting a process blocks the loop, so requests get a turn in between.


class Scheduler:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state = state
        self._runner = runner
        self._pass_due = False
        self.on_progress: Callable[[Job], None] = lambda job: None

    def enqueue(self, task: Task) -> None:
        def make_ready() -> None:
            task.job.queues[task.spec["requiredSlots"]][task] = None
            self.wake()

        task.enter("active")
        if self._state.scheduling_delay:
            task.timer.set(self._state.scheduling_delay, make_ready)
        else:
            task.timer.cancel()
            make_ready()

    def requeue(self, task: Task, *, by_user: bool, keep_processes: bool = False) -> None:
        """Take a task off its node to run again. Batch counts a requeue only if a user caused it."""
        if task.run and task.state == "running":
            if keep_processes:
                task.run.abandon()
                task.run.node.folders_in_use.add(task.run.folder)
            else:
                task.run.stop(ENDED_BY_USER)
        task.execution = Execution(started=task.execution.started, retries=task.execution.retries)
        task.requeues += by_user
        self.enqueue(task)
        self._vacate(task)
        self.on_progress(task.job)

    def terminate(self, task: Task) -> None:
        if task.run and task.state == "running":
            task.run.stop(ENDED_BY_USER)
        else:
            task.execution.ended, task.execution.failure = now(), ENDED_BY_USER
        self._complete(task)

    def clean_up(self, task: Task) -> None:
        """Remove a task's folder from its node."""
        task.timer.cancel()
        if task.run and not task.cleaned_up:
            self._runner.discard(task.run.folder)
            task.cleaned_up = True

    def refresh(self, node: Node) -> None:
        """Bring a node's state, and its place among the vacancies, in line with what it holds."""
        if node.state in ("idle", "running", "offline"):
            node.enter("running" if node.tasks else "idle" if node.schedulable else "offline")
        vacancies = node.pool.vacancies
        vacancies[node.free_slots].pop(node, None)
        node.free_slots = node.pool.spec["taskSlotsPerNode"] - sum(node.tasks.values())
        if node.free_slots and node.schedulable and node.state in ("idle", "running"):
            vacancies[node.free_slots][node] = None
            self.wake()

    def wake(self) -> None:
        if not self._pass_due:
            self._pass_due = True
            asyncio.get_running_loop().call_soon(self._place_what_fits)

    def _place_what_fits(self) -> None:
        self._pass_due = False
        if self._runner.processes.closed:
            return
        jobs = [
            job for job in self._state.jobs.values() if job.state == "active" and any(job.queues.values())
        ]
        starts = 0
        for job in sorted(jobs, key=lambda job: -job.spec["priority"]):
            pool = self._state.pools.get(job.pool_id.lower())
            while pool and self._place_one(job, pool):
                starts += 1
                if starts == _STARTS_PER_PASS:
                    self.wake()
                    return

    def _place_one(self, job: Job, pool: Pool) -> bool:
        if 0 <= job.spec["maxParallelTasks"] <= len(job.placed):
            return False
        candidates = [next(iter(queue)) for queue in job.queues.values() if queue]
        if job.manager and job.manager.state == "active":  # Nothing goes ahead of the job manager.
            is_ready = job.manager in job.queues[job.manager.spec["requiredSlots"]]
            candidates = [job.manager] if is_ready else []
        for task in sorted(candidates, key=lambda task: task.state_since):
            slots = task.spec["requiredSlots"]
            if task.spec.get("runExclusive"):
                slots = max(slots, pool.spec["taskSlotsPerNode"])
            if node := self._choose_node(task, pool, slots):
                self._place(task, node, slots)
                return True
        return False

    def _choose_node(self, task: Task, pool: Pool, slots: int) -> Node | None:
        spread = pool.spec["taskSchedulingPolicy"]["nodeFillType"] == "Spread"
        for free in sorted((free for free in pool.vacancies if free >= slots), reverse=spread):
            for node in pool.vacancies[free]:
                if (preparation := _awaited_preparation(task.job, node)) and preparation.failure:
                    continue
                if node.dedicated or task.spec.get("allowLowPriorityNode", True):
                    return node
        return None

    def _place(self, task: Task, node: Node, slots: int) -> None:
        job = task.job
        del job.queues[task.spec["requiredSlots"]][task]
        job.placed[task] = None
        node.tasks[task] = slots
        task.node, task.run, task.cleaned_up = node, None, False
        self.refresh(node)

        if "jobPreparationTask" in job.spec and node not in job.preparations:
            run = self._runner.prepare(node, job.spec["jobPreparationTask"], job)
            job.preparations[node] = Preparation(run)
            run.start(lambda: self._prepared(job, node, run))
        if (preparation := _awaited_preparation(job, node)) and not preparation.ended:
            task.enter("preparing")
        else:
            self._start(task, node)

    def _prepared(self, job: Job, node: Node, run: Run) -> None:
        for task in [task for task in node.tasks if task.job is job and task.state == "preparing"]:
            if run.execution.failure:
                self.requeue(task, by_user=False)  # With no error of its own, as on Azure.
            else:
                self._start(task, node)

    def _start(self, task: Task, node: Node) -> None:
        task.enter("running")
        task.run = self._runner.prepare(node, task.spec, task.job)
        task.run.execution.retries = task.execution.retries
        task.execution = task.run.execution
        node.tasks_run += 1
        if task not in node.recent_tasks:
            node.recent_tasks.append(task)
        task.run.start(lambda: self._complete(task))

    def _complete(self, task: Task) -> None:
        task.job.queues[task.spec["requiredSlots"]].pop(task, None)
        task.job.unfinished -= 1
        task.enter("completed")
        if task.node and task.execution.result == "success":
            task.node.tasks_succeeded += 1
        task.timer.set(seconds_in(task.spec["constraints"]["retentionTime"]), lambda: self.clean_up(task))
        self._vacate(task)
        self.wake()
        self.on_progress(task.job)

    def _vacate(self, task: Task) -> None:
        node = task.node
        if node is None or task not in node.tasks:
            return
        del node.tasks[task], task.job.placed[task]
        self.refresh(node)
        if not node.tasks and node.when_drained:
            action, node.when_drained = node.when_drained, None
            action()


def _awaited_preparation(job: Job, node: Node) -> Execution | None:
    preparation = job.preparations.get(node)
    return preparation.run.execution if preparation and preparation.run.spec["waitForSuccess"] else None
