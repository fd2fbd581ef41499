"""HTTP that Batch and Blob have in common: versions, conditions, ranges and file bodies."""

import asyncio
import contextlib
import itertools
import re
import socket
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import BinaryIO

from aiohttp import web

from reef_azbatch.emulator.common.errors import ServiceError, invalid_header
from reef_azbatch.emulator.common.times import http_date, now, parse_http_date

CHUNK_BYTES = 1 << 20
_TICKS_BEFORE_1970 = 621_355_968_000_000_000
_etags = itertools.count(_TICKS_BEFORE_1970 + time.time_ns() // 100)


@dataclass(frozen=True)
class Version:
    """One edit of a resource."""

    etag: str = field(default_factory=lambda: f"0x{next(_etags):X}")
    modified: datetime = field(default_factory=now)

    def headers(self, *, quoted: bool = False) -> dict[str, str]:
        return {"ETag": f'"{self.etag}"' if quoted else self.etag, "Last-Modified": http_date(self.modified)}


def check_conditions(request: web.BaseRequest, version: Version | None) -> None:
    """Apply the four `If-` headers to a resource, or to the absence of one."""
    headers = request.headers
    if "If-Match" in headers and not _matches(headers["If-Match"], version):
        raise _not_met(412)
    if version is None:
        return
    modified = version.modified.replace(microsecond=0)
    if (limit := _date_header(request, "If-Unmodified-Since")) and modified > limit:
        raise _not_met(412)
    since = _date_header(request, "If-Modified-Since")
    if _matches(headers.get("If-None-Match", ""), version) or (since and modified <= since):
        raise _not_met(304 if request.method in ("GET", "HEAD") else 412)


def _matches(etags: str, version: Version | None) -> bool:
    return version is not None and any(tag.strip(' "') in ("*", version.etag) for tag in etags.split(","))


def _date_header(request: web.BaseRequest, name: str) -> datetime | None:
    try:
        return parse_http_date(request.headers[name]) if name in request.headers else None
    except ValueError:
        raise invalid_header(name, request.headers[name]) from None


def _not_met(status: int) -> ServiceError:
    return ServiceError(status, "ConditionNotMet", "The condition in the request's headers is not met.")


def requested_range(request: web.BaseRequest, header: str, size: int) -> range | None:
    if header not in request.headers:
        return None
    match = re.fullmatch(r"bytes=([0-9]{1,19})-([0-9]{0,19})", request.headers[header])
    if not match:
        raise invalid_header(header, request.headers[header])
    span = range(int(match[1]), min(int(match[2]) + 1, size) if match[2] else size)
    if not span:
        error = ServiceError(416, "InvalidRange", f"The range is invalid for a size of {size} bytes.")
        error.headers["Content-Range"] = f"bytes */{size}"
        raise error
    return span


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise ServiceError(413, "RequestBodyTooLarge", "The request body is too large.", MaxLimit=limit)
    return bytes(body)


class Listing(web.Response):
    """A reply that tells the log how many items it holds."""

    items_returned = 0


class FileReply(web.StreamResponse):
    """Part of an open file. Holding it open keeps the reply whole if the file is replaced meanwhile."""

    def __init__(self, file: BinaryIO, span: range, *, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(status=status, headers=headers)
        self.content_length = len(span)
        self.file = file
        self._span = span

    async def send(self, request: web.BaseRequest) -> None:
        with self.file:
            await self.prepare(request)
            self.file.seek(self._span.start)
            left = 0 if request.method == "HEAD" else len(self._span)
            while left and (chunk := self.file.read(min(left, CHUNK_BYTES))):
                await self.write(chunk)
                left -= len(chunk)
                await asyncio.sleep(0)  # A fast reader must not starve other requests.
            if left:
                self.force_close()  # The file shrank, and the client must not wait for the rest.


def reset(transport: asyncio.BaseTransport | None) -> None:
    """End a connection with a TCP reset, as a failing network does."""
    if isinstance(transport, asyncio.WriteTransport) and not transport.is_closing():
        with contextlib.suppress(OSError):
            linger_for_no_time = struct.pack("ii", 1, 0)
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger_for_no_time)
        transport.abort()
