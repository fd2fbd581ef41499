"""The emulator's side of `control.Control`: one method for each of that class's, where they are described."""

import contextlib
import json
import math
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from aiohttp import web

from reef_azbatch.emulator.batch import bodies, wire
from reef_azbatch.emulator.batch import operations as batch_operations
from reef_azbatch.emulator.batch.images import DEFAULT_IMAGE, DOCKER_IMAGE, IMAGES, WINDOWS_IMAGE, image_name
from reef_azbatch.emulator.batch.jobs import Jobs
from reef_azbatch.emulator.batch.pools import Pools
from reef_azbatch.emulator.batch.scheduler import Scheduler
from reef_azbatch.emulator.blob import routes as blob_routes
from reef_azbatch.emulator.blob.store import BlobStore
from reef_azbatch.emulator.common.account import CONTROL_PREFIX, Account
from reef_azbatch.emulator.common.checks import flag
from reef_azbatch.emulator.common.errors import ServiceError
from reef_azbatch.emulator.common.faults import Faults
from reef_azbatch.emulator.common.gate import RequestLog
from reef_azbatch.emulator.common.signing import Entra, same_secret
from reef_azbatch.emulator.nodes.endpoints import Endpoints
from reef_azbatch.emulator.nodes.metadata import MetadataService
from reef_azbatch.emulator.nodes.model import Json, State
from reef_azbatch.emulator.nodes.relay import Links
from reef_azbatch.emulator.nodes.runs import Runner

_TARGETS = {
    "batch",
    "blob",
    *(operation.name for operation in batch_operations.OPERATIONS),
    *(operation.name for operation in blob_routes.OPERATIONS.values()),
}
_USUAL_CODES = {403: "AuthenticationFailed", 429: "TooManyRequests", 503: "ServerBusy"}
# These strike when they are called. The others are counted each time that they hit a request.
_IMMEDIATE_FAULTS = frozenset(
    """preempt announce_eviction reboot remove_node make_unusable fail_preparation rerun_task signal_task
    terminate_task delete_task terminate_job delete_job delete_pool corrupt_blob cut_links
    cut_endpoints retire_image""".split()  # noqa: SIM905
)
_FIRST_FRONTEND_PORT = 20_000  # Below the ports that the system gives to outgoing connections.
_PORTS_PER_ENDPOINT = 1000


@dataclass
class ControlRoutes:
    _account: Account
    _state: State
    _pools: Pools
    _jobs: Jobs
    _scheduler: Scheduler
    _runner: Runner
    _store: BlobStore
    _links: Links
    _endpoints: Endpoints
    _metadata: MetadataService
    _entra: Entra
    _faults: Faults
    _log: RequestLog

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if not same_secret(request.headers.get("Authorization", ""), f"Bearer {self._account.key}"):
            return web.json_response({"error": "The key is not this emulator's account key."}, status=403)
        name = request.path.removeprefix(CONTROL_PREFIX)
        if name.startswith("_") or name == "handle" or not hasattr(self, name):
            return web.json_response({"error": f"There is no control call named {name!r}."}, status=404)
        try:
            result = getattr(self, name)(**json.loads(await request.read()))
        except (ServiceError, ValueError, TypeError) as error:
            return web.json_response({"error": str(error)}, status=400)
        if name in _IMMEDIATE_FAULTS:
            self._faults.fired[name] += 1
        return web.json_response({"result": result})

    # Looking

    def jobs(self) -> list[Json]:
        return [wire.job(self._account.endpoint, job) for job in self._state.jobs.values()]

    def pools(self) -> list[Json]:
        return [wire.pool(self._account.endpoint, pool) for pool in self._state.pools.values()]

    def nodes(self, pool_id: str | None) -> list[Json]:
        nodes = self._state.nodes() if pool_id is None else self._state.pool(pool_id).nodes.values()
        return [wire.node(self._account.endpoint, node) for node in nodes]

    def tasks(self, job_id: str | None) -> list[Json]:
        jobs = self._state.jobs.values() if job_id is None else [self._state.job(job_id)]
        return [wire.task(self._account.endpoint, task) for job in jobs for task in job.tasks.values()]

    def blobs(self, container: str | None) -> list[str]:
        containers = self._store.containers.items()
        return sorted(
            f"{name}/{blob}" for name, held in containers if container in (None, name) for blob in held.blobs
        )

    def requests(self) -> list[Json]:
        return list(self._log.entries)

    def processes(self) -> list[int]:
        return sorted(process.pid for process in self._runner.processes.all())

    def faults_fired(self) -> dict[str, int]:
        return dict(self._faults.fired)

    # Setting up

    def create_pool(self, **options: Any) -> None:
        self._pools.create(ready_pool(**options), at_once=True)

    def issue_token(self, lifetime: float) -> str:
        _check_seconds("lifetime", lifetime)
        return self._entra.issue(lifetime)

    def add_application(self, application_id: str, version: str, folder: str) -> None:
        self._runner.applications.add(application_id, version, Path(folder))

    def evaluate_autoscale(self, pool_id: str) -> None:
        self._pools.autoscaler(self._state.pool(pool_id)).skip_interval()

    def configure(self, **settings: Any) -> None:
        for name, value in settings.items():
            if name in ("scheduling_delay", "allocation_delay"):
                _check_seconds(name, value)
            elif name == "spot_refused":
                flag(name, value)
            elif name == "task_environment":
                bodies.ENVIRONMENT(name, [{"name": key, "value": each} for key, each in value.items()])
            elif name not in ("page_size", "node_quota", "job_quota"):
                raise ValueError(f"There is no setting named {name!r}.")
            elif value is not None or name == "page_size":
                lowest = 1 if name == "page_size" else 0
                if type(value) is not int or value < lowest:
                    raise ValueError(f"{name} must be a whole number, at least {lowest}, not {value!r}.")
        for name, value in settings.items():
            setattr(self._state, name, value)

    # Nodes

    def preempt(self, node_id: str, notice: float, restore_after: float | None) -> None:
        _check_seconds("notice", notice)
        _check_seconds("restore_after", restore_after or 0)
        self._pools.preempt(self._state.node(node_id), notice, restore_after)

    def restore(self, node_id: str) -> None:
        self._pools.restore(self._state.node(node_id))

    def announce_eviction(self, node_id: str, seconds: float) -> None:
        _check_seconds("seconds", seconds)
        self._pools.announce_eviction(self._state.node(node_id), seconds)

    def reboot(self, node_id: str) -> None:
        self._pools.reboot(self._state.node(node_id), by_user=False)

    def remove_node(self, node_id: str) -> None:
        self._pools.remove_at_once(self._state.node(node_id))

    def make_unusable(self, node_id: str, code: str, message: str) -> None:
        self._pools.make_unusable(self._state.node(node_id), code, message)

    def fail_preparation(self, job_id: str, command: str) -> None:
        spec = bodies.PREPARATION_TASK("preparation task", {"commandLine": command})
        self._jobs.set_preparation(self._state.job(job_id), spec)

    def notices_down(self, down: bool) -> None:
        self._metadata.down = down

    # Tasks, jobs and pools

    def rerun_task(self, job_id: str, task_id: str, keep_first: bool) -> None:
        task = self._state.job(job_id).task(task_id)
        if task.state != "running" or task.run is None:
            raise ValueError(f"Task {task.id!r} is {task.state}, and only a running task can be rerun.")
        if not keep_first:
            self._runner.processes.kill(task.run.origin)
        self._scheduler.requeue(task, by_user=False, keep_processes=keep_first)

    def signal_task(self, job_id: str, task_id: str, signal: int, match: str | None) -> list[int]:
        run = self._state.job(job_id).task(task_id).run
        found = self._runner.processes.find(run.origin) if run else []
        main = [process for process in found if run and process.pid == run.pid]
        if match is None:
            chosen = main
        else:
            matching = [process for process in found if match in _command_line(process)]
            chosen = [process for process in matching if process not in main] or matching
        if not chosen:
            raise ValueError(
                f"Task {task_id!r} has no live process" + (f" that matches {match!r}." if match else ".")
            )
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal)
        return [process.pid for process in chosen]

    def terminate_task(self, job_id: str, task_id: str) -> None:
        self._jobs.terminate_task(self._state.job(job_id).task(task_id))

    def delete_task(self, job_id: str, task_id: str) -> None:
        self._jobs.delete_task(self._state.job(job_id).task(task_id))

    def terminate_job(self, job_id: str) -> None:
        self._jobs.terminate(self._state.job(job_id), "UserTerminate")

    def delete_job(self, job_id: str) -> None:
        self._jobs.delete(self._state.job(job_id))

    def delete_pool(self, pool_id: str) -> None:
        self._pools.delete(self._state.pool(pool_id))

    def retire_image(self, publisher: str, offer: str, sku: str) -> None:
        name, names = f"{publisher}/{offer}/{sku}".lower(), list(map(image_name, IMAGES))
        if name not in names:
            raise ValueError(f"There is no image {name}. Use one of: {', '.join(names)}.")
        self._state.retired_images.add(name)

    # Service trouble. `when` is the rate, count, seconds and seed.

    def throttle(self, operation: str | None, status: int, retry_after: float | None, **when: Any) -> None:
        error = _injected(status, None)
        if retry_after is not None:
            _check_seconds("retry_after", retry_after)
            error.headers["Retry-After"] = f"{retry_after:g}"
        self._faults.arm("throttle", _target(operation), error=error, **when)

    def fail(self, operation: str | None, status: int, code: str | None, **when: Any) -> None:
        self._faults.arm("fail", _target(operation), error=_injected(status, code), **when)

    def reset_connections(self, operation: str | None, **when: Any) -> None:
        self._faults.arm("reset_connections", _target(operation), **when)

    def lose_replies(self, operation: str | None, **when: Any) -> None:
        self._faults.arm("lose_replies", _target(operation), **when)

    def outage(self, seconds: float) -> None:
        self._faults.arm("outage", seconds=seconds)

    def fail_task_adds(self, status: str, code: str | None, **when: Any) -> None:
        if status not in ("ServerError", "ClientError"):
            raise ValueError(f"status must be ServerError or ClientError, not {status!r}.")
        error = (
            _injected(500, code)
            if status == "ServerError"
            else _injected(400, code or "InvalidPropertyValue")
        )
        self._faults.arm("fail_task_adds", error=error, **when)

    def hide_from_listings(self, task_id: str | None, **when: Any) -> None:
        self._faults.arm("hide_from_listings", task_id and task_id.lower(), **when)

    def corrupt_blob(self, container: str, name: str) -> None:
        self._store.corrupt(container, name)

    def deny_tokens(self, denied: bool) -> None:
        self._entra.denied = denied

    def clear_faults(self) -> None:
        self._entra.denied = False
        self._state.retired_images.clear()
        self._faults.clear()
        self._metadata.down = False

    # Links

    def cut_links(self, node_id: str | None, silent: bool, seconds: float | None) -> None:
        _check_seconds("seconds", seconds or 0)
        self._links.cut(node_id and self._state.node(node_id).id, silent=silent, seconds=seconds)

    def mend_links(self, node_id: str | None) -> None:
        self._links.mend(node_id and self._state.node(node_id).id)

    def cut_endpoints(self, silent: bool, seconds: float | None) -> None:
        _check_seconds("seconds", seconds or 0)
        self._endpoints.cut(silent=silent, seconds=seconds)

    def mend_endpoints(self) -> None:
        self._endpoints.mend()


def _target(operation: str | None) -> str | None:
    if operation is not None and operation not in _TARGETS:
        raise ValueError(
            f"There is no operation named {operation!r}. Use one of: {', '.join(sorted(_TARGETS))}."
        )
    return operation


def _injected(status: int, code: str | None) -> ServiceError:
    if not 400 <= status <= 599:
        raise ValueError(f"status must be from 400 to 599, not {status}.")
    code = code or _USUAL_CODES.get(status, "InternalError")
    return ServiceError(status, code, "The emulator was told to fail this request.")


def _check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number of seconds, at least 0, not {value!r}.")


def _command_line(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def ready_pool(
    pool_id: str,
    nodes: int,
    vm_size: str,
    slots: int,
    spot: bool,
    start_task: str | None,
    dedicated_nodes: int,
    inter_node: bool,
    inbound: dict[str, int] | None,
    identity: bool,
    windows: bool,
    docker: bool,
) -> Json:
    image = WINDOWS_IMAGE if windows else DOCKER_IMAGE if docker else DEFAULT_IMAGE
    machine = {name: image[name] for name in ("imageReference", "nodeAgentSKUId")}
    if docker:
        machine["containerConfiguration"] = {"type": "dockerCompatible"}
    body = {
        "id": pool_id,
        "vmSize": vm_size,
        "taskSlotsPerNode": slots,
        "targetDedicatedNodes": dedicated_nodes + (0 if spot else nodes),
        "targetLowPriorityNodes": nodes if spot else 0,
        "virtualMachineConfiguration": machine,
        "enableInterNodeCommunication": inter_node,
        "networkConfiguration": _network(inbound) if inbound else None,
        "startTask": None if start_task is None else {"commandLine": start_task},
    }
    spec: Json = bodies.POOL("pool", body)
    if identity:  # After the check, which refuses it as Batch's data plane does.
        spec["identity"] = _identity(pool_id)
    return spec


def _network(inbound: dict[str, int]) -> Json:
    nat_pools = [
        {
            "name": name,
            "protocol": "tcp",
            "backendPort": port,
            "frontendPortRangeStart": _FIRST_FRONTEND_PORT + index * _PORTS_PER_ENDPOINT,
            "frontendPortRangeEnd": _FIRST_FRONTEND_PORT + (index + 1) * _PORTS_PER_ENDPOINT - 1,
        }
        for index, (name, port) in enumerate(inbound.items())
    ]
    return {"endpointConfiguration": {"inboundNATPools": nat_pools}}


def _identity(name: str) -> Json:
    group = f"/subscriptions/{uuid.UUID(int=0)}/resourceGroups/emulator"
    identity = {
        "resourceId": f"{group}/providers/Microsoft.ManagedIdentity/userAssignedIdentities/{name}",
        "clientId": str(uuid.uuid4()),
        "principalId": str(uuid.uuid4()),
    }
    return {"type": "UserAssigned", "userAssignedIdentities": [identity]}
