"""Every Batch request body that the emulator supports. A property not listed here is refused."""

from typing import Any

from reef_azbatch.emulator.batch.images import IMAGES, image_name
from reef_azbatch.emulator.batch.network_bodies import NETWORK
from reef_azbatch.emulator.common.checks import (
    Check,
    array,
    choice,
    duration,
    flag,
    integer,
    matching,
    missing,
    only,
    record,
    text,
)
from reef_azbatch.emulator.common.errors import invalid_property
from reef_azbatch.emulator.common.times import FOREVER

_ID = matching(r"[A-Za-z0-9_-]{1,64}", "an id is 1 to 64 letters, digits, hyphens and underscores")
_NOT_BLANK = matching(r"\s*\S.*", "it cannot be blank")
_RETRIES = integer(-1)
_METADATA = array(record({"name": _NOT_BLANK, "value": text}, required=("name", "value")))
_VARIABLE_NAME = matching(r"[^=]+", "a variable's name cannot be empty or hold =")
ENVIRONMENT = array(record({"name": _VARIABLE_NAME, "value": text}, required=("name",)))
_AUTO_USER = record(
    {"scope": choice("pool", "task"), "elevationLevel": choice("nonadmin", "admin")},
    defaults={"scope": "pool", "elevationLevel": "nonadmin"},
)
_RESOURCE_FILE = record(
    {
        "httpUrl": text,
        "filePath": matching(r"(?!/|(.*/)?\.\.(/|$)).+", "it must be a relative path with no .. in it"),
        "fileMode": matching(r"[0-7]{3,4}", "it must be a mode in octal"),
    },
    required=("httpUrl", "filePath"),
)
_OUTPUT_FILE = record(
    {
        "filePattern": _NOT_BLANK,
        "destination": record(
            {"container": record({"containerUrl": text, "path": text}, required=("containerUrl",))},
            required=("container",),
        ),
        "uploadOptions": record(
            {"uploadCondition": choice("TaskSuccess", "TaskFailure", "TaskCompletion")},
            required=("uploadCondition",),
        ),
    },
    required=("filePattern", "destination", "uploadOptions"),
)
_REGISTRY = record(
    {
        "registryServer": text,
        "username": text,
        "password": text,
        "identityReference": record({"resourceId": text}),
    }
)
_CONTAINER_SETTINGS = record(
    {
        "imageName": _NOT_BLANK,
        "containerRunOptions": text,
        "registry": _REGISTRY,
        "workingDirectory": only("taskWorkingDirectory"),
    },
    required=("imageName",),
)
_PACKAGES = array(record({"applicationId": _NOT_BLANK, "version": text}, required=("applicationId",)), 10)


def _user_identity(name: str, value: Any) -> Any:
    identity = record({"autoUser": _AUTO_USER, "username": _NOT_BLANK})(name, value)
    if len(identity) > 1:
        raise invalid_property(name, identity["username"], "give username or autoUser, not both")
    return identity or {"autoUser": _AUTO_USER(name, {})}


def _command(fields: dict[str, Check], defaults: dict[str, Any], *required: str) -> Check:
    """Any kind of task."""
    common = {
        "commandLine": _NOT_BLANK,
        "environmentSettings": ENVIRONMENT,
        "resourceFiles": array(_RESOURCE_FILE),
        "userIdentity": _user_identity,
        "containerSettings": _CONTAINER_SETTINGS,
    }
    return record(
        common | fields, required=(*required, "commandLine"), defaults={"userIdentity": {}, **defaults}
    )


# The retry count has no default here, because it is inherited from the job.
_TASK_CONSTRAINTS = record(
    {"maxWallClockTime": duration(), "retentionTime": duration(), "maxTaskRetryCount": _RETRIES},
    defaults={"maxWallClockTime": FOREVER, "retentionTime": "P7D"},
)
_TASK_FIELDS = {
    "id": _ID,
    "displayName": text,
    "constraints": _TASK_CONSTRAINTS,
    "requiredSlots": integer(1),
    "outputFiles": array(_OUTPUT_FILE),
    "applicationPackageReferences": _PACKAGES,
}
_TASK_DEFAULTS = {"constraints": {}, "requiredSlots": 1}
TASK = _command(_TASK_FIELDS, _TASK_DEFAULTS, "id")
TASK_REPLACEMENT = record({"constraints": _TASK_CONSTRAINTS}, defaults={"constraints": {}})
# Each task is checked as it is added, so that a bad one fails alone.
TASK_COLLECTION = record({"value": array(lambda _, task: task, at_most=100)}, required=("value",))

_IMAGE_REFERENCE = record(
    {"publisher": text, "offer": text, "sku": text, "version": text},
    required=("publisher", "offer", "sku"),
    defaults={"version": "latest"},
)
_MACHINE = record(
    {
        "imageReference": _IMAGE_REFERENCE,
        "nodeAgentSKUId": text,
        "containerConfiguration": record(
            {
                "type": choice("dockerCompatible", "criCompatible"),
                "containerImageNames": array(_NOT_BLANK),
                "containerRegistries": array(_REGISTRY),
            },
            required=("type",),
        ),
        # A client can see nothing of these but that they are shown.
        "nodePlacementConfiguration": record({"policy": choice("regional", "zonal")}),
        "diskEncryptionConfiguration": record({"targets": array(choice("OsDisk", "TemporaryDisk"))}),
        "osDisk": record(
            {
                "caching": choice("none", "readonly", "readwrite"),
                "diskSizeGB": integer(1),
                "managedDisk": record({"storageAccountType": text}),
            }
        ),
    },
    required=("imageReference", "nodeAgentSKUId"),
)


def _supported_machine(name: str, value: Any) -> Any:
    machine = _MACHINE(name, value)
    agents = {image_name(image): image["nodeAgentSKUId"] for image in IMAGES}
    image = image_name(machine)
    if image not in agents:
        raise invalid_property("imageReference", image, f"the supported images are {', '.join(agents)}")
    if machine["nodeAgentSKUId"].lower() != agents[image]:
        raise invalid_property("nodeAgentSKUId", machine["nodeAgentSKUId"], f"{image} needs {agents[image]}")
    return machine


_START_TASK = _command(
    {"maxTaskRetryCount": _RETRIES, "waitForSuccess": flag}, {"maxTaskRetryCount": 0, "waitForSuccess": True}
)
_RESIZE_TIMEOUT = duration(at_least=300)
_SIZE_FIELDS = {
    "targetDedicatedNodes": integer(0),
    "targetLowPriorityNodes": integer(0),
    "resizeTimeout": _RESIZE_TIMEOUT,
}
# A resize that leaves out a target sets it to zero; it does not keep the old one.
_SIZE_DEFAULTS = {"targetDedicatedNodes": 0, "targetLowPriorityNodes": 0, "resizeTimeout": "PT15M"}
_POOL_CHANGES = {
    "displayName": text,
    "startTask": _START_TASK,
    "metadata": _METADATA,
    "applicationPackageReferences": _PACKAGES,
}
_AUTOSCALE = {"autoScaleFormula": text, "autoScaleEvaluationInterval": duration(300, at_most=168 * 3600)}
AUTOSCALE_ENABLING = record(_AUTOSCALE)
AUTOSCALE_EVALUATION = record({"autoScaleFormula": text}, required=("autoScaleFormula",))
_USER_ACCOUNT = record(
    {"name": _NOT_BLANK, "password": text, "elevationLevel": choice("nonadmin", "admin")},
    required=("name", "password"),
    defaults={"elevationLevel": "nonadmin"},
)
_POOL_FIELDS = {
    **_SIZE_FIELDS,
    **_POOL_CHANGES,
    "vmSize": lambda name, value: _NOT_BLANK(name, value).lower(),
    "virtualMachineConfiguration": _supported_machine,
    "enableAutoScale": flag,
    **_AUTOSCALE,
    "userAccounts": array(_USER_ACCOUNT),
    "enableInterNodeCommunication": flag,
    "networkConfiguration": NETWORK,
    "taskSlotsPerNode": integer(1, 256),
    "taskSchedulingPolicy": record(
        {"nodeFillType": choice("Spread", "Pack"), "jobDefaultOrder": choice("none", "creationtime")},
        defaults={"nodeFillType": "Spread", "jobDefaultOrder": "none"},
    ),
}
_POOL_REQUIRED = ("vmSize", "virtualMachineConfiguration")
_POOL_DEFAULTS = {
    **_SIZE_DEFAULTS,
    "enableAutoScale": False,
    "enableInterNodeCommunication": False,
    "taskSlotsPerNode": 1,
    "taskSchedulingPolicy": {},
}


def _pool(own_fields: dict[str, Check]) -> Check:
    """A pool or an auto pool, which is sized either by targets or by a formula."""
    fields = record(
        own_fields | _POOL_FIELDS, required=(*own_fields, *_POOL_REQUIRED), defaults=_POOL_DEFAULTS
    )

    def check(name: str, value: Any) -> Any:
        pool = fields(name, value)
        for key in _SIZE_FIELDS if pool["enableAutoScale"] else _AUTOSCALE:
            if value.get(key) is not None:
                reason = f"it cannot be given when enableAutoScale is {str(pool['enableAutoScale']).lower()}"
                raise invalid_property(key, value[key], reason)
        if pool["enableAutoScale"]:
            if "autoScaleFormula" not in pool:
                raise missing("autoScaleFormula")
            pool.setdefault("autoScaleEvaluationInterval", "PT15M")
        return pool

    return check


POOL = _pool({"id": _ID})
POOL_UPDATE = record(_POOL_CHANGES)

_RUNNING_TASKS = choice("requeue", "terminate", "taskcompletion")
POOL_RESIZE = record(
    {**_SIZE_FIELDS, "nodeDeallocationOption": _RUNNING_TASKS},
    defaults={**_SIZE_DEFAULTS, "nodeDeallocationOption": "requeue"},
)
NODE_REMOVAL = record(
    {
        "nodeList": array(text, 100),
        "resizeTimeout": _RESIZE_TIMEOUT,
        "nodeDeallocationOption": _RUNNING_TASKS,
    },
    required=("nodeList",),
    defaults={"resizeTimeout": "PT15M", "nodeDeallocationOption": "requeue"},
)
NODE_REBOOT = record({"nodeRebootOption": _RUNNING_TASKS}, defaults={"nodeRebootOption": "requeue"})
NODE_DISABLING = record(
    {"nodeDisableSchedulingOption": _RUNNING_TASKS}, defaults={"nodeDisableSchedulingOption": "requeue"}
)

_AUTO_POOL = record(
    {
        "autoPoolIdPrefix": matching(r"[A-Za-z0-9_-]{1,20}", "a prefix is an id of 20 characters at most"),
        "poolLifetimeOption": only("job"),
        "keepAlive": flag,
        "pool": _pool({}),
    },
    required=("poolLifetimeOption", "pool"),
    defaults={"keepAlive": False},
)


def _pool_info(name: str, value: Any) -> Any:
    info = record({"poolId": _ID, "autoPoolSpecification": _AUTO_POOL})(name, value)
    if not info:
        raise missing("poolId")
    if len(info) > 1:
        raise invalid_property(name, info["poolId"], "give poolId or autoPoolSpecification, not both")
    return info


MANAGER_FLAGS = ("killJobOnCompletion", "runExclusive", "allowLowPriorityNode")
PREPARATION_TASK = _command(
    {
        "id": _ID,
        "constraints": _TASK_CONSTRAINTS,
        "waitForSuccess": flag,
        "rerunOnNodeRebootAfterSuccess": only(True),
    },
    {
        "id": "jobpreparation",
        "constraints": {},
        "waitForSuccess": True,
        "rerunOnNodeRebootAfterSuccess": True,
    },
)
_JOB_CHANGES = {
    "priority": integer(-1000, 1000),
    "maxParallelTasks": integer(-1),
    "allowTaskPreemption": only(False),
    "constraints": record(
        {"maxWallClockTime": duration(), "maxTaskRetryCount": _RETRIES},
        defaults={"maxWallClockTime": FOREVER, "maxTaskRetryCount": 0},
    ),
    "poolInfo": _pool_info,
    "onAllTasksComplete": choice("noaction", "terminatejob"),
    "metadata": _METADATA,
}
_JOB_DEFAULTS = {
    "priority": 0,
    "maxParallelTasks": -1,
    "allowTaskPreemption": False,
    "constraints": {},
    "onAllTasksComplete": "noaction",
}
JOB = record(
    {
        **_JOB_CHANGES,
        "id": _ID,
        "displayName": text,
        "usesTaskDependencies": only(False),
        "onTaskFailure": only("noaction"),
        "commonEnvironmentSettings": ENVIRONMENT,
        "jobManagerTask": _command(
            _TASK_FIELDS | dict.fromkeys(MANAGER_FLAGS, flag),
            _TASK_DEFAULTS | dict.fromkeys(MANAGER_FLAGS, True),
            "id",
        ),
        "jobPreparationTask": PREPARATION_TASK,
        "jobReleaseTask": _command(
            {"id": _ID, "maxWallClockTime": duration(), "retentionTime": duration()},
            {"id": "jobrelease", "maxWallClockTime": "PT15M", "retentionTime": "P7D"},
        ),
    },
    required=("id", "poolInfo"),
    defaults={**_JOB_DEFAULTS, "usesTaskDependencies": False, "onTaskFailure": "noaction"},
)
JOB_UPDATE = record(_JOB_CHANGES)
JOB_REPLACEMENT = record(_JOB_CHANGES, required=("poolInfo",), defaults={**_JOB_DEFAULTS, "metadata": []})
JOB_TERMINATION = record({"terminateReason": text}, defaults={"terminateReason": "UserTerminate"})
JOB_DISABLING = record({"disableTasks": choice("requeue", "terminate", "wait")}, required=("disableTasks",))
NOTHING = record({})
