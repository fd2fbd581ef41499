"""The Batch operations that the emulator supports: where each lives, and what it may be sent."""

import re
from dataclasses import dataclass

from reef_azbatch.emulator.batch import bodies
from reef_azbatch.emulator.common.checks import Check


@dataclass(frozen=True)
class Operation:
    name: str  # What its handler is found by, and what faults are aimed at.
    method: str
    path: str
    query: tuple[str, ...] = ()
    body: Check = bodies.NOTHING


_POOL = "/pools/(?P<pool>[^/]+)"
_NODE = f"{_POOL}/nodes/(?P<node>[^/]+)"
_JOB = "/jobs/(?P<job>[^/]+)"
_TASK = f"{_JOB}/tasks/(?P<task>[^/]+)"
_FILE = "/files/(?P<file>.+)"
_SELECT = ("$select",)
_PAGED = ("$filter", "maxresults", "$skiptoken")
_LIST = (*_PAGED, *_SELECT)

BATCH_OPERATIONS = (
    Operation("create_task", "POST", f"{_JOB}/tasks", body=bodies.TASK),
    Operation("add_tasks", "POST", f"{_JOB}/addtaskcollection", body=bodies.TASK_COLLECTION),
    Operation("list_tasks", "GET", f"{_JOB}/tasks", _LIST),
    Operation("get_task", "GET", _TASK, _SELECT),
    Operation("replace_task", "PUT", _TASK, body=bodies.TASK_REPLACEMENT),
    Operation("delete_task", "DELETE", _TASK),
    Operation("terminate_task", "POST", f"{_TASK}/terminate"),
    Operation("reactivate_task", "POST", f"{_TASK}/reactivate"),
    Operation("list_task_files", "GET", f"{_TASK}/files", (*_PAGED, "recursive")),
    Operation("get_task_file", "GET|HEAD", _TASK + _FILE),
    Operation("create_job", "POST", "/jobs", body=bodies.JOB),
    Operation("list_jobs", "GET", "/jobs", _LIST),
    Operation("get_job", "GET", _JOB, _SELECT),
    Operation("update_job", "PATCH", _JOB, body=bodies.JOB_UPDATE),
    Operation("replace_job", "PUT", _JOB, body=bodies.JOB_REPLACEMENT),
    Operation("delete_job", "DELETE", _JOB, ("force",)),
    Operation("terminate_job", "POST", f"{_JOB}/terminate", ("force",), bodies.JOB_TERMINATION),
    Operation("disable_job", "POST", f"{_JOB}/disable", body=bodies.JOB_DISABLING),
    Operation("enable_job", "POST", f"{_JOB}/enable"),
    Operation("get_task_counts", "GET", f"{_JOB}/taskcounts"),
    Operation("list_preparations", "GET", f"{_JOB}/jobpreparationandreleasetaskstatus", _LIST),
    Operation("create_pool", "POST", "/pools", body=bodies.POOL),
    Operation("list_pools", "GET", "/pools", _LIST),
    Operation("get_pool", "GET", _POOL, _SELECT),
    Operation("pool_exists", "HEAD", _POOL),
    Operation("update_pool", "PATCH", _POOL, body=bodies.POOL_UPDATE),
    Operation("delete_pool", "DELETE", _POOL),
    Operation("resize_pool", "POST", f"{_POOL}/resize", body=bodies.POOL_RESIZE),
    Operation("stop_resize", "POST", f"{_POOL}/stopresize"),
    Operation("remove_nodes", "POST", f"{_POOL}/removenodes", body=bodies.NODE_REMOVAL),
    Operation("enable_autoscale", "POST", f"{_POOL}/enableautoscale", body=bodies.AUTOSCALE_ENABLING),
    Operation("disable_autoscale", "POST", f"{_POOL}/disableautoscale"),
    Operation("evaluate_autoscale", "POST", f"{_POOL}/evaluateautoscale", body=bodies.AUTOSCALE_EVALUATION),
    Operation("list_supported_images", "GET", "/supportedimages", _PAGED),
    Operation("list_nodes", "GET", f"{_POOL}/nodes", _LIST),
    Operation("get_node", "GET", _NODE, _SELECT),
    Operation("reboot_node", "POST", f"{_NODE}/reboot", body=bodies.NODE_REBOOT),
    Operation("disable_scheduling", "POST", f"{_NODE}/disablescheduling", body=bodies.NODE_DISABLING),
    Operation("enable_scheduling", "POST", f"{_NODE}/enablescheduling"),
    Operation("list_node_files", "GET", f"{_NODE}/files", (*_PAGED, "recursive")),
    Operation("get_node_file", "GET|HEAD", _NODE + _FILE),
)


def find_operation(method: str, raw_path: str) -> tuple[Operation, dict[str, str]] | None:
    """The operation, and the parts of its path, still percent-encoded."""
    for operation in BATCH_OPERATIONS:
        if method in operation.method.split("|") and (match := re.fullmatch(operation.path, raw_path)):
            return operation, match.groupdict()
    return None
