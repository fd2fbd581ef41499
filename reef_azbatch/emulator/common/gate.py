"""The way in for every request: picks the service, applies faults, and keeps the log."""

import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from aiohttp import web

from reef_azbatch.emulator.common.account import CONTROL_PREFIX, METADATA_PREFIX
from reef_azbatch.emulator.common.errors import ServiceError
from reef_azbatch.emulator.common.exchange import FileReply, reset
from reef_azbatch.emulator.common.faults import Faults

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_logger = logging.getLogger(__name__)


class Listing(web.Response):
    """A reply that tells the log how many items it holds."""

    items_returned = 0


class Service(Protocol):
    name: str

    def operation(self, request: web.BaseRequest) -> str:
        """The name of what is asked for, or "unknown"."""

    async def perform(self, request: web.BaseRequest) -> web.StreamResponse:
        """Raises ServiceError."""

    def refusal(self, error: ServiceError) -> web.Response: ...


class RequestLog:
    def __init__(self) -> None:
        self.entries: deque[dict[str, Any]] = deque(maxlen=20_000)

    def add(self, request: web.BaseRequest, operation: str, reply: web.StreamResponse | None) -> None:
        self.entries.append(
            {
                "time": time.time(),
                "operation": operation,
                "method": request.method,
                "path": request.path,
                "query": {name: value for name, value in request.query.items() if name != "sig"},
                "status": None if reply is None else reply.status,
                "items": reply.items_returned if isinstance(reply, Listing) else None,
            }
        )


@dataclass
class Gate:
    batch: Service
    blob: Service
    blob_prefix: str
    control: Handler
    metadata: Handler
    faults: Faults
    log: RequestLog

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._dispatch(request)
        except ConnectionError:
            return web.Response(status=400)  # The client has gone, so nobody reads this.

    async def _dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        if path.startswith(CONTROL_PREFIX):
            return await self.control(request)
        if path.startswith(METADATA_PREFIX):
            return await self.metadata(request)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        service = self.blob if f"{path}/".startswith(f"{self.blob_prefix}/") else self.batch
        operation = service.operation(request)
        reply = await self._answer(service, operation, request)
        self.log.add(request, operation, reply)
        if reply is None:
            reset(request.transport)
            raise ConnectionResetError
        if isinstance(reply, FileReply):
            await reply.send(request)
        return reply

    async def _answer(
        self, service: Service, operation: str, request: web.BaseRequest
    ) -> web.StreamResponse | None:
        """The reply, or None if the connection is to be reset."""
        fault = self.faults.for_request(service.name, operation)
        if fault and fault.kind != "lose_replies":
            return service.refusal(fault.error) if fault.error else None
        try:
            reply = await service.perform(request)
        except ServiceError as error:
            reply = service.refusal(error)
        except ConnectionError:
            raise
        except Exception as error:
            _logger.exception("The emulator failed in %s", operation)
            reply = service.refusal(ServiceError(500, "InternalError", f"The emulator failed: {error!r}"))
        if fault and isinstance(reply, FileReply):
            reply.file.close()
        return None if fault else reply
