"""The Batch REST API: from a request, to the model, to a reply."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlencode

from aiohttp import web

from reef_azbatch.emulator.batch import bodies, odata, wire
from reef_azbatch.emulator.batch.admission import Admission, auto_pool, check_subnet
from reef_azbatch.emulator.batch.images import IMAGES, listed_image
from reef_azbatch.emulator.batch.jobs import Jobs, require_open
from reef_azbatch.emulator.batch.node_files import FILES, list_files, node_folder, serve_file, task_folder
from reef_azbatch.emulator.batch.operations import find_operation
from reef_azbatch.emulator.batch.pools import Pools
from reef_azbatch.emulator.common.account import Account
from reef_azbatch.emulator.common.errors import ServiceError, invalid_query, unsupported
from reef_azbatch.emulator.common.exchange import Listing, check_conditions, read_body
from reef_azbatch.emulator.common.faults import Faults
from reef_azbatch.emulator.common.signing import BATCH, Entra, check_batch_signature
from reef_azbatch.emulator.common.times import iso
from reef_azbatch.emulator.nodes.model import Job, Json, Node, Pool, Resource, State, Task

_MAX_BODY_BYTES = 1_048_576
_JSON = {"Content-Type": "application/json;odata=minimalmetadata"}
_R = TypeVar("_R", bound=Resource)


@dataclass
class Call:
    """A checked request. Asking for its resource applies the request's conditions to that resource."""

    request: web.BaseRequest
    state: State
    path: dict[str, str]
    body: Json
    has_token: bool

    def pool(self) -> Pool:
        return self._checked(self.state.pool(self.path["pool"]))

    def node(self) -> Node:
        return self.state.pool(self.path["pool"]).node(self.path["node"])

    def job(self) -> Job:
        return self._checked(self.state.job(self.path["job"]))

    def task(self) -> Task:
        return self._checked(self.state.task(self.path["job"], self.path["task"]))

    def flag(self, name: str) -> bool:
        value = self.request.query.get(name, "false")
        if value.lower() not in ("true", "false"):
            raise invalid_query(name, value, "it must be true or false")
        return value.lower() == "true"

    def _checked(self, resource: _R) -> _R:
        if "file" not in self.path:  # There the conditions are about the file.
            check_conditions(self.request, resource.version)
        return resource


@dataclass(eq=False, repr=False)
class BatchRoutes:
    name = "batch"

    _account: Account
    _state: State
    _pools: Pools
    _jobs: Jobs
    _admission: Admission
    _entra: Entra
    _faults: Faults

    def __post_init__(self) -> None:
        self._base = self._account.endpoint

    def operation(self, request: web.BaseRequest) -> str:
        found = find_operation(request.method, request.rel_url.raw_path)
        return found[0].name if found else "unknown"

    async def perform(self, request: web.BaseRequest) -> web.StreamResponse:
        has_token = self._entra.admits(request, BATCH)
        if not has_token:
            check_batch_signature(request, self._account.name, self._account.key)
        found = find_operation(request.method, request.rel_url.raw_path)
        if found is None:
            raise unsupported("Operation", f"{request.method} {request.path}")
        operation, path = found
        if "api-version" not in request.query:
            raise ServiceError(400, "MissingRequiredQueryParameter", "The query has no api-version.")
        for name in request.query:
            if name not in operation.query and name.lower() not in ("api-version", "timeout"):
                raise unsupported("QueryParameter", name)
        try:
            sent = json.loads(await read_body(request, _MAX_BODY_BYTES) or "{}")
        except (ValueError, RecursionError):
            raise ServiceError(400, "InvalidRequestBody", "The request body is not valid JSON.") from None
        parts = {name: unquote(part) for name, part in path.items()}
        call = Call(request, self._state, parts, operation.body("request body", sent), has_token)
        reply: web.StreamResponse = getattr(self, operation.name)(call)
        reply.headers["request-id"] = str(uuid.uuid4())
        return reply

    def refusal(self, error: ServiceError) -> web.Response:
        kind = "Microsoft.Azure.Batch.Protocol.Entities.Container.errors/@Element"
        body = self._document(kind, wire.error(error))
        return web.Response(status=error.status, body=body, headers=_JSON | error.headers)

    def _document(self, kind: str, content: Json) -> bytes:
        return json.dumps({"odata.metadata": f"{self._base}/$metadata#{kind}", **content}).encode()

    def _changed(self, status: int, resource: Resource) -> web.Response:
        url = wire.url_of(self._base, resource)
        if status == 201 and isinstance(resource, Job):
            url = f"{self._base}/jobs/job-1"  # Whatever the job's id, as on Azure.
        headers = {"DataServiceId": url}
        if status == 201:
            headers["Location"] = url
        if not isinstance(resource, Node):
            headers |= resource.version.headers()
        return web.Response(status=status, headers=headers)

    def _show(self, call: Call, collection: odata.Collection, resource: Resource) -> web.Response:
        shown = odata.selector(collection, call.request.query)(collection.render(self._base, resource))
        headers = _JSON if isinstance(resource, Node) else _JSON | resource.version.headers()
        return web.Response(body=self._document(f"{collection.name}/@Element", shown), headers=headers)

    def _list(self, call: Call, collection: odata.Collection, items: Iterable[Any]) -> web.Response:
        query = call.request.query
        select = odata.selector(collection, query)
        found, token = odata.page(collection, items, query, self._state.page_size)
        if collection is wire.TASKS:
            found = [task for task in found if not self._faults.hides(task.id)]
        content: Json = {"value": [select(collection.render(self._base, item)) for item in found]}
        if token:
            next_query = urlencode({**query, "$skiptoken": token}, quote_via=quote, safe="$:/")
            content["odata.nextLink"] = f"{self._base}{call.request.rel_url.raw_path}?{next_query}"
        return self._listing(collection.name, content)

    def _listing(self, kind: str, content: Json) -> web.Response:
        reply = Listing(body=self._document(kind, content), headers=_JSON)
        reply.items_returned = len(content["value"])
        return reply

    def _list_files(self, call: Call, folder: Path, owner: Resource) -> web.Response:
        files = list_files(folder, wire.url_of(self._base, owner), recursive=call.flag("recursive"))
        return self._list(call, FILES, files)

    # Pools

    def create_pool(self, call: Call) -> web.Response:
        check_subnet(call.body, has_token=call.has_token)
        self._admission.check_pool(call.body)
        return self._changed(201, self._pools.create(call.body))

    def list_pools(self, call: Call) -> web.Response:
        return self._list(call, wire.POOLS, self._state.pools.values())

    def get_pool(self, call: Call) -> web.Response:
        return self._show(call, wire.POOLS, call.pool())

    def pool_exists(self, call: Call) -> web.Response:
        return web.Response(headers=call.pool().version.headers())

    def update_pool(self, call: Call) -> web.Response:
        pool = call.pool()
        self._admission.check_pool_changes(call.body)
        self._pools.update(pool, call.body)
        return self._changed(200, pool)

    def delete_pool(self, call: Call) -> web.Response:
        self._pools.delete(call.pool())
        return web.Response(status=202)

    def resize_pool(self, call: Call) -> web.Response:
        self._pools.resize(pool := call.pool(), call.body)
        return self._changed(202, pool)

    def stop_resize(self, call: Call) -> web.Response:
        self._pools.stop_resize(pool := call.pool())
        return self._changed(202, pool)

    def remove_nodes(self, call: Call) -> web.Response:
        self._pools.remove_nodes(pool := call.pool(), call.body)
        return self._changed(202, pool)

    def enable_autoscale(self, call: Call) -> web.Response:
        self._pools.enable_autoscale(pool := call.pool(), call.body)
        return self._changed(200, pool)

    def disable_autoscale(self, call: Call) -> web.Response:
        self._pools.disable_autoscale(pool := call.pool())
        return self._changed(200, pool)

    def evaluate_autoscale(self, call: Call) -> web.Response:
        run, _ = self._pools.autoscaler(pool := call.pool()).evaluate(call.body["autoScaleFormula"])
        return web.Response(body=self._document("autoscalerun", run), headers=_JSON | pool.version.headers())

    def list_supported_images(self, call: Call) -> web.Response:
        images = [listed_image(image, self._state.retired_images) for image in IMAGES]
        return self._list(call, wire.SUPPORTED_IMAGES, images)

    # Nodes

    def list_nodes(self, call: Call) -> web.Response:
        return self._list(call, wire.NODES, call.pool().nodes.values())

    def get_node(self, call: Call) -> web.Response:
        return self._show(call, wire.NODES, call.node())

    def reboot_node(self, call: Call) -> web.Response:
        self._pools.reboot(node := call.node(), call.body["nodeRebootOption"], by_user=True)
        return self._changed(202, node)

    def disable_scheduling(self, call: Call) -> web.Response:
        option = call.body["nodeDisableSchedulingOption"]
        self._pools.set_scheduling(node := call.node(), enabled=False, option=option)
        return self._changed(200, node)

    def enable_scheduling(self, call: Call) -> web.Response:
        self._pools.set_scheduling(node := call.node(), enabled=True)
        return self._changed(200, node)

    def list_node_files(self, call: Call) -> web.Response:
        return self._list_files(call, node_folder(node := call.node()), node)

    def get_node_file(self, call: Call) -> web.StreamResponse:
        node = call.node()
        return serve_file(call.request, node_folder(node), call.path["file"], wire.url_of(self._base, node))

    # Jobs

    def create_job(self, call: Call) -> web.Response:
        check_subnet(auto_pool(call.body), has_token=call.has_token)
        return self._changed(201, self._jobs.create(call.body))

    def list_jobs(self, call: Call) -> web.Response:
        return self._list(call, wire.JOBS, self._state.jobs.values())

    def get_job(self, call: Call) -> web.Response:
        return self._show(call, wire.JOBS, call.job())

    def update_job(self, call: Call) -> web.Response:
        self._jobs.update(job := call.job(), call.body)
        return self._changed(200, job)

    replace_job = update_job  # Its body comes with a default for everything that was left out.

    def delete_job(self, call: Call) -> web.Response:
        self._jobs.delete(call.job(), force=call.flag("force"))
        return web.Response(status=202)

    def terminate_job(self, call: Call) -> web.Response:
        self._jobs.terminate(job := call.job(), call.body["terminateReason"], force=call.flag("force"))
        return self._changed(202, job)

    def disable_job(self, call: Call) -> web.Response:
        self._jobs.disable(job := call.job(), call.body["disableTasks"])
        return self._changed(202, job)

    def enable_job(self, call: Call) -> web.Response:
        self._jobs.enable(job := call.job())
        return self._changed(202, job)

    def get_task_counts(self, call: Call) -> web.Response:
        body = self._document("taskcountsresult/@Element", wire.task_counts(call.job()))
        return web.Response(body=body, headers=_JSON)

    def list_preparations(self, call: Call) -> web.Response:
        job = call.job()
        if "jobPreparationTask" not in job.spec:
            raise ServiceError(409, "JobPreparationTaskNotSpecified", "The job has no preparation task.")
        return self._list(call, wire.PREPARATIONS, job.preparations.items())

    # Tasks

    def create_task(self, call: Call) -> web.Response:
        return self._changed(201, self._jobs.add_task(call.job(), call.body))

    def add_tasks(self, call: Call) -> web.Response:
        require_open(job := call.job())
        results = [self._add_one(job, sent) for sent in call.body["value"]]
        # Azure promises no order, so a client that pairs results with tasks by position must be caught.
        return self._listing("taskaddresult", {"value": results[::-1]})

    def _add_one(self, job: Job, sent: Any) -> Json:
        try:
            if fault := self._faults.for_task_add():
                raise fault.with_traceback(None)
            task = self._jobs.add_task(job, bodies.TASK("task", sent))
        except ServiceError as error:
            return {
                "status": "ServerError" if error.status >= 500 else "ClientError",
                "taskId": sent.get("id") if isinstance(sent, dict) else None,
                "error": wire.error(error),
            }
        return {
            "status": "Success",
            "taskId": task.id,
            "eTag": task.version.etag,
            "lastModified": iso(task.version.modified),
            "location": wire.url_of(self._base, task),
        }

    def list_tasks(self, call: Call) -> web.Response:
        return self._list(call, wire.TASKS, call.job().tasks.values())

    def get_task(self, call: Call) -> web.Response:
        return self._show(call, wire.TASKS, call.task())

    def replace_task(self, call: Call) -> web.Response:
        self._jobs.replace_task(task := call.task(), call.body)
        return self._changed(200, task)

    def delete_task(self, call: Call) -> web.Response:
        self._jobs.delete_task(call.task())
        return web.Response()

    def terminate_task(self, call: Call) -> web.Response:
        self._jobs.terminate_task(task := call.task())
        return self._changed(204, task)

    def reactivate_task(self, call: Call) -> web.Response:
        self._jobs.reactivate_task(task := call.task())
        return self._changed(204, task)

    def list_task_files(self, call: Call) -> web.Response:
        return self._list_files(call, task_folder(task := call.task()), task)

    def get_task_file(self, call: Call) -> web.StreamResponse:
        task = call.task()
        return serve_file(call.request, task_folder(task), call.path["file"], wire.url_of(self._base, task))
