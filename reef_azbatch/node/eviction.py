"""Watches Azure's Scheduled Events for notice that this spot node is to be taken back."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from reef_azbatch.node.files.storage import is_loopback

EMULATOR_VARIABLE = "REEF_EMULATOR_METADATA_URL"
AZURE_METADATA_URL = "http://169.254.169.254"
_BATCH_DOMAINS = (".batch.azure.com", ".batch.usgovcloudapi.net", ".batch.chinacloudapi.cn")
_EVENTS_PATH = "/metadata/scheduledevents?api-version=2020-07-01"
_NAME_PATH = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"

_PERIOD_SECONDS = 1.0
_SHORTEST_TIMEOUT_SECONDS = 5.0
# The first request switches the service on, which can take two minutes.
_LONGEST_TIMEOUT_SECONDS = 150.0
_USUAL_NOTICE_SECONDS = 30.0
_LARGEST_REPLY_BYTES = 1 << 20


def metadata_url(environment: Mapping[str, str]) -> str | None:
    """Where to watch for evictions, if anywhere. Azure's address is used only on a real Batch node."""
    if environment.get("AZ_BATCH_NODE_IS_DEDICATED", "").lower() != "false":
        return None
    emulated = environment.get(EMULATOR_VARIABLE, "")
    if is_loopback(emulated):
        return emulated.rstrip("/")
    with contextlib.suppress(ValueError):
        account = urlsplit(environment.get("AZ_BATCH_ACCOUNT_URL", ""))
        if account.scheme == "https" and (account.hostname or "").endswith(_BATCH_DOMAINS):
            return AZURE_METADATA_URL
    return None


def preemptions(document: Any, machine: str, now: float) -> dict[str, float]:
    """The seconds left before each eviction of this machine, by event id."""
    found = {}
    for event in document["Events"]:
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            named = machine.lower() in [resource.lower() for resource in event["Resources"]]
            if named and event["EventType"] == "Preempt":
                found[str(event["EventId"])] = _seconds_left(event.get("NotBefore"), now)
    return found


def _seconds_left(not_before: str | None, now: float) -> float:
    from email.utils import parsedate_to_datetime

    if not not_before:
        return 0.0  # The event has started.
    try:
        return max(0.0, parsedate_to_datetime(not_before).timestamp() - now)
    except ValueError:
        return _USUAL_NOTICE_SECONDS


class EvictionWatch:
    """Azure allows a machine only a few requests a second, so its shims share the latest answer."""

    def __init__(self, url: str, shared_folder: Path) -> None:
        self._url = url
        self._latest = shared_folder / "reef-azbatch-evictions-v1.json"
        self._began = time.time()
        self._machine = ""
        self._timeout = _SHORTEST_TIMEOUT_SECONDS

    def run(self, report: Callable[[dict[str, float]], object]) -> NoReturn:
        """Report the standing notices whenever they change. Blocks, so it needs a thread of its own."""
        standing: dict[str, float] = {}
        while True:
            try:
                notices = self._recent_answer()
                if notices is None:
                    notices = self._ask()
            except Exception:
                # Whatever is wrong with the service, the work goes on.
                time.sleep(_PERIOD_SECONDS)
                continue
            if notices.keys() != standing.keys():
                standing = notices
                report(notices)
            time.sleep(_PERIOD_SECONDS / 2)

    def _recent_answer(self) -> dict[str, float] | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            asked, notices = json.loads(self._latest.read_bytes())
            age = time.time() - asked
            if asked >= self._began and 0 <= age < _PERIOD_SECONDS:
                return {event: max(0.0, seconds - age) for event, seconds in notices.items()}
        return None

    def _ask(self) -> dict[str, float]:
        self._machine = self._machine or self._get(_NAME_PATH).decode().strip()
        document = json.loads(self._get(_EVENTS_PATH))
        notices = preemptions(document, self._machine, time.time())
        draft = self._latest.with_suffix(f".{os.getpid()}")
        try:
            draft.write_text(json.dumps([time.time(), notices]))
            draft.replace(self._latest)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
        return notices

    def _get(self, path: str) -> bytes:
        timeout, self._timeout = self._timeout, min(2 * self._timeout, _LONGEST_TIMEOUT_SECONDS)
        url = urlsplit(self._url + path)
        # HTTP/1.0 ends a reply by closing. `http.client` would load OpenSSL into every shim on a spot node.
        with socket.create_connection((url.hostname, url.port or 80), timeout) as connection:
            request = f"GET {url.path}?{url.query} HTTP/1.0\r\nHost: {url.netloc}\r\nMetadata: true\r\n\r\n"
            connection.sendall(request.encode())
            with connection.makefile("rb") as reply:
                head, _, body = reply.read(_LARGEST_REPLY_BYTES).partition(b"\r\n\r\n")
        self._timeout = _SHORTEST_TIMEOUT_SECONDS
        if head.split()[1:2] != [b"200"]:
            raise OSError("The metadata service refused.")
        return body
