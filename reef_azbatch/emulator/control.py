"""Looks inside a running emulator, and makes things go wrong in it."""

import http.client
import json
import os
import ssl
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, cast
from urllib.parse import urlsplit

from reef_azbatch.emulator.common.account import CONTROL_PREFIX, Account, EmulatorError

_Records = list[dict[str, Any]]


class Control:
    """A remote control for one emulator. Any thread may use it.

    A call has taken effect when it returns. Calls are not logged, and no fault applies to them. Each
    raises `EmulatorError` if what it names does not exist or is in the wrong state.

    `throttle`, `fail`, `reset_connections` and `lose_replies` share these arguments:

    - `operation`: a name such as "create_job", "add_tasks", "list_tasks" or "put_blob", as `requests`
      shows them; "batch" or "blob" for a whole service; None for everything. An unknown name is refused
      with the list of known ones.
    - `rate`: the share of those requests that are hit, drawn from `seed`.
    - `count`, `seconds`: the fault ends after so many hits or so long, whichever is first. With neither,
      it lasts until `clear_faults`.

    Faults add up. A request meets them in the order in which they were set, and the first hit decides.
    """

    def __init__(self, account: Account) -> None:
        self.account = account
        self._tls = ssl.create_default_context(cafile=account.ca_file) if account.ca_file else None

    def _call(self, call: str, /, **arguments: object) -> Any:
        # http.client, unlike urllib, takes no notice of proxy variables.
        host = urlsplit(self.account.endpoint).netloc
        connection = (
            http.client.HTTPSConnection(host, timeout=60, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, timeout=60)
        )
        headers = {"Authorization": f"Bearer {self.account.key}"}
        try:
            connection.request("POST", CONTROL_PREFIX + call, json.dumps(arguments).encode(), headers)
            reply = json.load(connection.getresponse())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise EmulatorError(f"The emulator at {self.account.endpoint} did not answer: {error}") from error
        finally:
            connection.close()
        if "error" in reply:
            raise EmulatorError(f"{call}: {reply['error']}")
        return reply["result"]

    # Looking

    def jobs(self) -> _Records:
        """Every job, oldest first, as Batch's JSON."""
        return cast(_Records, self._call("jobs"))

    def pools(self) -> _Records:
        """Every pool, oldest first, as Batch's JSON."""
        return cast(_Records, self._call("pools"))

    def nodes(self, pool_id: str | None = None) -> _Records:
        """The nodes of one pool or of all, oldest first, as Batch's JSON."""
        return cast(_Records, self._call("nodes", pool_id=pool_id))

    def tasks(self, job_id: str | None = None) -> _Records:
        """The tasks of one job or of all, oldest first, as Batch's JSON."""
        return cast(_Records, self._call("tasks", job_id=job_id))

    def blobs(self, container: str | None = None) -> list[str]:
        """The blobs of one container or of all, each as "container/name". A missing container has none."""
        return cast(list[str], self._call("blobs", container=container))

    def requests(self) -> _Records:
        """The last 20,000 Batch and Blob requests, in the order in which they were answered.

        Each has `time` (as `time.time()`), `operation`, `method`, `path`, `query` (a dict, without any
        signature), `status` (None if the connection was reset) and `items` (how many a list or a bulk
        add returned, otherwise None).
        """
        return cast(_Records, self._call("requests"))

    def processes(self) -> list[int]:
        """The ids of the live processes that came from any task, including daemons and orphans."""
        return cast(list[int], self._call("processes"))

    def faults_fired(self) -> dict[str, int]:
        """How often each fault has struck, by the name of the method that caused it."""
        return cast(dict[str, int], self._call("faults_fired"))

    # Setting up

    def create_pool(
        self,
        pool_id: str,
        *,
        nodes: int = 1,
        vm_size: str = "standard_d4s_v3",
        slots: int = 4,
        spot: bool = False,
        start_task: str | None = None,
        dedicated_nodes: int = 0,
        inter_node: bool = False,
        inbound: dict[str, int] | None = None,
        identity: bool = False,
        windows: bool = False,
        docker: bool = False,
    ) -> None:
        """Create a steady pool with `slots` task slots on each node, which spreads its tasks.

        The nodes are idle on return, unless they have the command line `start_task` to run first.

        Args:
            dedicated_nodes: So many more, which are dedicated even if `nodes` are spot.
            inter_node: Enable inter-node communication.
            inbound: The backend port of each inbound endpoint, by name.
            identity: Give it a user-assigned managed identity, as only the management API can.
            windows: Report a Windows image. Tasks still run on this machine's system.
            docker: Make it a container pool, whose tasks need container settings.
        """
        self._call(
            "create_pool",
            pool_id=pool_id,
            nodes=nodes,
            vm_size=vm_size,
            slots=slots,
            spot=spot,
            start_task=start_task,
            dedicated_nodes=dedicated_nodes,
            inter_node=inter_node,
            inbound=inbound,
            identity=identity,
            windows=windows,
            docker=docker,
        )

    def issue_token(self, lifetime: float) -> str:
        """A bearer token that Batch and Blob accept for so many seconds."""
        return cast(str, self._call("issue_token", lifetime=lifetime))

    def add_application(self, id: str, version: str, folder: str | os.PathLike[str]) -> None:
        """Add a copy of a folder as an application package. The latest added is the default version."""
        self._call("add_application", application_id=id, version=version, folder=os.path.abspath(folder))

    def evaluate_autoscale(self, pool_id: str) -> None:
        """Let a pool's evaluation interval pass at once, and apply its formula.

        The samples of that interval all show the pool as it is now. Any resize has begun on return.
        """
        self._call("evaluate_autoscale", pool_id=pool_id)

    def configure(
        self,
        *,
        scheduling_delay: float | EllipsisType = ...,
        allocation_delay: float | EllipsisType = ...,
        page_size: int | EllipsisType = ...,
        node_quota: int | EllipsisType | None = ...,
        job_quota: int | EllipsisType | None = ...,
        spot_refused: bool | EllipsisType = ...,
        task_environment: Mapping[str, str | None] | EllipsisType = ...,
    ) -> None:
        """Change the settings that are given, for what happens from now on.

        Args:
            scheduling_delay: Seconds that each task is queued before it can be placed. At first 0.
            allocation_delay: Seconds that a resize or a reboot takes. At first 0.02.
            page_size: The most items in a page of a Batch list. At first 1000.
            node_quota: The most nodes in the account, or None. A resize delivers what fits, and then
                reports `AccountCoreQuotaReached`.
            job_quota: The most jobs that are not completed, or None. One more is refused with
                `ActiveJobAndScheduleQuotaReached`.
            spot_refused: The account has no spot quota. A pool or a resize is still accepted, gets its
                dedicated nodes, and then reports `AccountLowPriorityCoreQuotaReached`.
            task_environment: Variables for every task, over its own and the inherited ones. None removes
                a variable. Each call replaces the last.
        """
        settings = {
            "scheduling_delay": scheduling_delay,
            "allocation_delay": allocation_delay,
            "page_size": page_size,
            "node_quota": node_quota,
            "job_quota": job_quota,
            "spot_refused": spot_refused,
            "task_environment": ... if task_environment is ... else dict(task_environment),
        }
        self._call("configure", **{name: value for name, value in settings.items() if value is not ...})

    # Nodes

    def preempt(self, node_id: str, *, notice: float = 0, restore_after: float | None = None) -> None:
        """Evict a node, spot or not: its processes die, its disk is lost, and its tasks are queued again.

        With `notice`, the eviction is announced now and happens that many seconds later. The node stays
        listed as `preempted` until `restore`, or for `restore_after` seconds.
        """
        self._call("preempt", node_id=node_id, notice=notice, restore_after=restore_after)

    def restore(self, node_id: str) -> None:
        """Bring a preempted or unusable node back under the same id, with an empty disk."""
        self._call("restore", node_id=node_id)

    def announce_eviction(self, node_id: str, seconds: float = 30) -> None:
        """Tell the node's pool, through Scheduled Events, that it goes in `seconds`. No eviction follows."""
        self._call("announce_eviction", node_id=node_id, seconds=seconds)

    def reboot(self, node_id: str) -> None:
        """Restart a node: its processes die, its disk is emptied, and its tasks are queued again."""
        self._call("reboot", node_id=node_id)

    def remove_node(self, node_id: str) -> None:
        """Take a node out of its pool at once, lowering the pool's target. Its tasks are queued again."""
        self._call("remove_node", node_id=node_id)

    def make_unusable(
        self,
        node_id: str,
        code: str = "DiskFull",
        message: str = "There is not enough disk space on the node",
    ) -> None:
        """Leave a node `unusable` with this error until `restore` or a reboot. Its tasks are queued again."""
        self._call("make_unusable", node_id=node_id, code=code, message=message)

    def fail_preparation(self, job_id: str, command: str) -> None:
        """Give a job a preparation task with this command line, which tasks placed from now on wait for.

        Where it fails, they go back to `active` with no error of their own, and avoid that node. Call
        it again with a command that succeeds to let them run.
        """
        self._call("fail_preparation", job_id=job_id, command=command)

    def notices_down(self, down: bool = True) -> None:
        """Make the service of eviction notices answer 503, each counted as a fault; or work again."""
        self._call("notices_down", down=down)

    # Tasks, jobs and pools

    def rerun_task(self, job_id: str, task_id: str, *, keep_first: bool = False) -> None:
        """Run a running task again, as Batch may after node trouble. No retry or requeue is counted.

        The first run's processes are killed. With `keep_first` they live on, and keep their folder.
        """
        self._call("rerun_task", job_id=job_id, task_id=task_id, keep_first=keep_first)

    def signal_task(self, job_id: str, task_id: str, signal: int, *, match: str | None = None) -> list[int]:
        """Send a signal to the main process of a task's latest run, and return the ids signalled.

        With `match`, send it instead to the descendants whose command line contains that text, or to
        the main process if it alone does. Finding no process is an error.
        """
        return cast(
            list[int], self._call("signal_task", job_id=job_id, task_id=task_id, signal=signal, match=match)
        )

    def terminate_task(self, job_id: str, task_id: str) -> None:
        """Terminate a task as another client would: SIGKILL to its process group, with no warning."""
        self._call("terminate_task", job_id=job_id, task_id=task_id)

    def delete_task(self, job_id: str, task_id: str) -> None:
        """Delete a task and its files as another client would, terminating it first."""
        self._call("delete_task", job_id=job_id, task_id=task_id)

    def terminate_job(self, job_id: str) -> None:
        """Terminate a job as another client would. Running tasks are killed; queued ones stay `active`."""
        self._call("terminate_job", job_id=job_id)

    def delete_job(self, job_id: str) -> None:
        """Delete a job as another client would. It is `deleting` for a moment, and then gone."""
        self._call("delete_job", job_id=job_id)

    def delete_pool(self, pool_id: str) -> None:
        """Delete a pool as another client would. Its tasks are queued again, with nowhere to run."""
        self._call("delete_pool", pool_id=pool_id)

    def retire_image(self, publisher: str, offer: str, sku: str) -> None:
        """List an image with an end of life in the past, and refuse new pools of it, until `clear_faults`.

        A job with such an auto pool is accepted, and then completes with a `schedulingError`.
        """
        self._call("retire_image", publisher=publisher, offer=offer, sku=sku)

    # Faults in requests and connections

    # Service trouble

    def throttle(
        self,
        operation: str | None = None,
        *,
        rate: float = 1.0,
        count: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
        status: int = 429,
        retry_after: float | None = 1,
    ) -> None:
        """Refuse requests with `status` and a `Retry-After` of so many seconds, or none if that is None."""
        when = {"rate": rate, "count": count, "seconds": seconds, "seed": seed}
        self._call("throttle", operation=operation, status=status, retry_after=retry_after, **when)

    def fail(
        self,
        operation: str | None = None,
        *,
        rate: float = 1.0,
        count: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
        status: int = 500,
        code: str | None = None,
    ) -> None:
        """Refuse requests with `status` and the error `code`, by default the usual one for that status."""
        when = {"rate": rate, "count": count, "seconds": seconds, "seed": seed}
        self._call("fail", operation=operation, status=status, code=code, **when)

    def reset_connections(
        self,
        operation: str | None = None,
        *,
        rate: float = 1.0,
        count: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
    ) -> None:
        """Reset the connection of requests before they take effect."""
        self._call(
            "reset_connections", operation=operation, rate=rate, count=count, seconds=seconds, seed=seed
        )

    def lose_replies(
        self,
        operation: str | None = None,
        *,
        rate: float = 1.0,
        count: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
    ) -> None:
        """Let requests take effect, and then reset their connection instead of answering."""
        self._call("lose_replies", operation=operation, rate=rate, count=count, seconds=seconds, seed=seed)

    def outage(self, seconds: float) -> None:
        """Reset every Batch and Blob request for `seconds`. Tasks run on, and time limits still expire."""
        self._call("outage", seconds=seconds)

    def fail_task_adds(
        self,
        *,
        rate: float = 1.0,
        count: int | None = None,
        status: str = "ServerError",
        code: str | None = None,
        seed: int | None = None,
    ) -> None:
        """Reject single tasks within bulk adds that answer 200. `rate` and `count` are in tasks.

        `status` is "ServerError" or "ClientError". The error `code` is by default `InternalError` for
        the first and `InvalidPropertyValue` for the second.
        """
        self._call("fail_task_adds", rate=rate, count=count, status=status, code=code, seed=seed)

    def hide_from_listings(
        self,
        task_id: str | None = None,
        *,
        rate: float = 1.0,
        count: int | None = None,
        seed: int | None = None,
    ) -> None:
        """Leave one task, or any, out of task lists, `count` times in all. Getting it by id still works."""
        self._call("hide_from_listings", task_id=task_id, rate=rate, count=count, seed=seed)

    def corrupt_blob(self, container: str, name: str) -> None:
        """Change one byte in the middle of a blob, and leave its size, ETag and stored MD5 as they were."""
        self._call("corrupt_blob", container=container, name=name)

    def deny_tokens(self, denied: bool = True) -> None:
        """Answer valid tokens, and links signed with delegated keys, with Azure's 403 for a missing role."""
        self._call("deny_tokens", denied=denied)

    def clear_faults(self) -> None:
        """End all service trouble, and bring back notices, roles and retired images.

        Nodes, links, endpoints and blobs stay as they are.
        """
        self._call("clear_faults")

    # Links

    def cut_links(
        self, node_id: str | None = None, *, silent: bool = False, seconds: float | None = None
    ) -> None:
        """Cut the gRPC connections of one node, or of all including later ones. Needs `proxy_links=True`.

        Connections are reset and new ones refused, for `seconds` or until `mend_links`. With `silent`,
        existing ones swallow bytes for ever, with no reset or FIN, and new ones hang until the mending.
        """
        self._call("cut_links", node_id=node_id, silent=silent, seconds=seconds)

    def mend_links(self, node_id: str | None = None) -> None:
        """Let one node, or all, connect again. Connections that were silenced stay dead."""
        self._call("mend_links", node_id=node_id)

    def cut_endpoints(self, *, silent: bool = False, seconds: float | None = None) -> None:
        """Cut the connections through all inbound endpoints, including later ones, as `cut_links` does."""
        self._call("cut_endpoints", silent=silent, seconds=seconds)

    def mend_endpoints(self) -> None:
        """Let inbound endpoints take connections again. Those that were silenced stay dead."""
        self._call("mend_endpoints")
