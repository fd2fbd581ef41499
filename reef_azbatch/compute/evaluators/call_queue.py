"""Keeps one evaluator's calls in order, and its stack of contexts."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from reef_azbatch.compute.evaluators.call import Call, CallEnded, Needs, Work
from reef_azbatch.compute.evaluators.resolver import Resolver
from reef_azbatch.compute.evaluators.worker import Ending, Worker
from reef_azbatch.compute.snapshots.snapshots import Snapshots
from reef_azbatch.driver.launch_spec import LaunchOptions
from reef_azbatch.driver.loop.forks import refuse_in_fork
from reef_azbatch.errors import BadInput, CallStopped, ContextUnavailable, LaunchCancelled
from reef_azbatch.protocol.calls import Kind
from reef_azbatch.protocol.contract import MOST_TICKETS

if TYPE_CHECKING:
    from reef_azbatch.compute.evaluators.evaluator import Context, Evaluator

T = TypeVar("T")
NEVER_MADE = 2**64 - 1


class CallQueue:
    def __init__(self, evaluator: Evaluator, options: LaunchOptions, events: bool) -> None:
        self.lock = threading.Condition()
        self.stack: list[Context] = [evaluator]
        self._evaluator = evaluator
        self._events = events
        self._unsent: deque[Call[Any]] = deque()
        self._failure: BaseException | None = None
        self.snapshots = Snapshots()
        self.resolver = Resolver()
        with self.lock, contextlib.ExitStack() as on_failure:
            on_failure.callback(self.resolver.close)
            self.worker = Worker(evaluator.container, self, options)
            on_failure.pop_all()

    def add(
        self, kind: Kind, context: Context, function: Any, args: Any, kwargs: Any, *, quiet: bool = False
    ) -> Call[Any]:
        refuse_in_fork()
        call: Call[Any] = Call(self, None)
        try:
            call._work = Work(kind, *self.snapshots.take(function, args, kwargs), Needs())
        except Exception as error:
            return self.enqueue(call, context, error, quiet=quiet)
        return self.enqueue(call, context, quiet=quiet)

    def push(self, parent: Context, child: Context, maker: Any, args: Any, kwargs: Any) -> None:
        with self.lock:
            if parent in self.stack[:-1]:
                raise BadInput(
                    "Contexts form a stack, and this one has a child already. Close that, or push onto it."
                )
            child.ready = self.add(Kind.PUSH, parent, maker, args, kwargs, quiet=True)
            if not child.ready._over:
                self.stack.append(child)

    def pop(self, context: Context) -> Future[None]:
        with self.lock:
            if context._closing is None:
                context._closing = Call(self, Work(Kind.POP, None, [], Needs()))
                if context in self.stack and not self._failure:
                    self.enqueue(context._closing, context, quiet=True)
                    self._drop(context)
                else:
                    context._closing._begin()
                    context._closing.set_result(None)
            return context._closing

    def workers(self) -> list[Worker]:
        return [self.worker]

    def withdraw(self, call: Call[Any]) -> None:
        self._drop_made_by(call)

    def on_room(self, worker: Worker) -> None:
        most = MOST_TICKETS if worker.takes_calls_ahead else 1
        while self._unsent and worker.ready and len(worker.calls) < most and not worker.recalling:
            call = self._unsent.popleft()
            if call._work and not call._over:
                context: Context = call._place
                # A context is known to the evaluator by the ticket that made it, and the root by 0.
                call._work.context = (context.ready._ticket or NEVER_MADE) if context.parent else 0
                worker.send(call)

    def on_settled(self, call: Call[Any], worker: Worker, kind: int) -> None:
        if kind != Kind.RESULT:
            self._drop_made_by(call)

    def on_returned(self, calls: list[Call[Any]]) -> None:
        self._unsent.extendleft(reversed(calls))

    def on_ended(self, worker: Worker, ending: Ending) -> None:
        calls = [call for call in (ending.running, *ending.waiting, *self._unsent) if call and not call._over]
        self._unsent.clear()
        if ending.was_stopped or isinstance(ending.outcome, LaunchCancelled):
            self._failure, verdict = CallStopped("The evaluator was closed."), ending.close_error
        else:
            self._failure = verdict = ending.error()
            verdict.contexts = tuple(self.stack)
            verdict.calls = tuple(filter(self._is_users, calls))
        for call in calls:
            if verdict is self._failure or call._begun:
                self.resolver.settle(call, self._failure)
            else:
                call._withdraw()
        self.stack.clear()
        ended = self._evaluator.ended
        self.resolver.do(ended.set_exception if verdict else ended.set_result, verdict)
        self.resolver.do(self.snapshots.clear)
        self.resolver.close()

    def _is_users(self, call: Call[Any]) -> bool:
        return call is not self._evaluator.ready and call._work is not None and call._work.kind is Kind.CALL

    def enqueue(
        self, call: Call[T], context: Context, error: BaseException | None = None, *, quiet: bool = False
    ) -> Call[T]:
        if self._events and not quiet:
            promise = call._promise = self._evaluator.container.manager.promise()
            call.add_done_callback(lambda _: promise.post(CallEnded(call)))
        with self.lock:
            if not (error := error or self._failure) and context not in self.stack:
                error = ContextUnavailable("The context has been closed, or could not be made.")
            if error:
                call._refuse(error)
            else:
                call._place = context
                self._unsent.append(call)
                self.on_room(self.worker)
        return call

    def _drop_made_by(self, call: Call[Any]) -> None:
        if context := next((context for context in self.stack[1:] if context.ready is call), None):
            self._drop(context)

    def _drop(self, context: Context) -> None:
        del self.stack[self.stack.index(context) :]
