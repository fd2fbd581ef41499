"""Holds an event back until what it promises is true: output delivered, declared files collected."""

import asyncio
from dataclasses import replace

from reef_azbatch.core.events import Event, Exited, FinalEvent, Lost
from reef_azbatch.core.machine import Machine
from reef_azbatch.driver.background import Background
from reef_azbatch.driver.collected_notes import CollectedNotes
from reef_azbatch.driver.collector import Collector
from reef_azbatch.driver.event_stream import EventStream
from reef_azbatch.driver.journal import Journal
from reef_azbatch.driver.output_router import OutputRouter


class Publisher:
    def __init__(
        self,
        stream: EventStream,
        router: OutputRouter,
        collector: Collector,
        notes: CollectedNotes,
        machine: Machine,
        background: Background,
        journal: Journal,
    ) -> None:
        self._journal = journal
        self._stream = stream
        self._router = router
        self._collector = collector
        self._notes = notes
        self._state = machine.state
        self._background = background
        self._exits: dict[asyncio.Task[None], str] = {}  # Not yet published, with their container's id.
        self._last_events: set[asyncio.Task[None]] = set()

    def publish(self, event: Event) -> None:
        self._journal.note(event)  # At once: a container is not busy while its outputs download.
        if isinstance(event, Exited):
            task = self._background.spawn(self._publish_exit(event))
            self._exits[task] = event.container.id
            task.add_done_callback(self._exits.pop)
        elif isinstance(event, FinalEvent):
            # When the job fails, a driver may leave its loop at the first of these, so all exits go first.
            earlier = [
                task for task, id in self._exits.items() if id == event.container.id or self._state.failure
            ]
            task = self._background.spawn(self._publish_last(event, earlier))
            self._last_events.add(task)
            task.add_done_callback(self._last_events.discard)
        else:
            self._stream.put(event)

    async def drain(self) -> None:
        while self._exits or self._last_events:
            await asyncio.wait([*self._exits, *self._last_events])

    async def _publish_exit(self, exited: Exited) -> None:
        exited = await self._collector.collect(exited)
        await self._notes.add(exited)
        lost_output = await self._router.flush(exited.process)
        exited = replace(exited, output_errors=exited.output_errors + lost_output)
        if exited.output_errors:
            self._journal.note_lost_outputs(exited)
        self._stream.put(exited)

    async def _publish_last(self, event: FinalEvent, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        for process in event.processes if isinstance(event, Lost) else ():
            await self._router.flush(process)
        self._stream.put(event)
