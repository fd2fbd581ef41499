import asyncio
import sys
from datetime import datetime, timezone

import pytest
from azure.batch import aio, models
from azure.core.exceptions import HttpResponseError
from emulator_support import Cloud, is_alive, refusal, shell, until

from reef_azbatch.emulator.nodes.runs import split_command_line


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ('a  "b c" d"e f"g ""', ["a", "b c", "de fg", ""]),
        (r'say "a \"b\" c" \"', ["say", 'a "b" c', '"']),
        (r"echo $HOME 'a b' * \n", ["echo", "$HOME", "'a", "b'", "*", r"\n"]),
    ],
)
def test_only_double_quotes_group_arguments(line: str, arguments: list[str]) -> None:
    assert split_command_line(line) == arguments


def test_task_gets_batch_folders_and_variables_and_no_secrets(cloud: Cloud) -> None:
    cloud.create_pool("pool")
    cloud.add_job(commonEnvironmentSettings=[{"name": "A", "value": "job"}, {"name": "B", "value": "job"}])

    task = cloud.run(shell("env; echo HERE=$(pwd)"), environmentSettings=[{"name": "B", "value": "task"}])

    seen = dict(line.split("=", 1) for line in cloud.read("task").splitlines())
    assert (seen["A"], seen["B"]) == ("job", "task")
    assert seen["HERE"] == seen["AZ_BATCH_TASK_WORKING_DIR"]
    assert seen["HERE"] == seen["AZ_BATCH_NODE_ROOT_DIR"] + "/workitems/job/job-1/task/wd"
    assert seen["AZ_BATCH_NODE_ID"] == task["nodeInfo"]["nodeId"]
    assert [name for name in seen if name.startswith("AZURE_")] == ["AZURE_POD_IDENTITY_AUTHORITY_HOST"]
    assert (task["executionInfo"]["result"], task["previousState"]) == ("success", "running")


@pytest.mark.parametrize(
    ("command", "constraints", "exit_code", "code", "retries"),
    [
        (shell("exit 3"), {"maxTaskRetryCount": 2}, 3, "FailureExitCode", 2),
        (shell("kill -9 $$"), {}, -9, "FailureExitCode", 0),
        ("no-such-program", {"maxTaskRetryCount": 2}, None, "CommandProgramNotFound", 0),
        ("sleep 600", {"maxWallClockTime": "PT0.05S"}, -9, "TaskEnded", 0),
    ],
)
def test_endings(
    ready: Cloud, command: str, constraints: dict, exit_code: int, code: str, retries: int
) -> None:
    info = ready.run(command, constraints=constraints)["executionInfo"]

    assert (info.get("exitCode"), info["failureInfo"]["code"], info["retryCount"]) == (
        exit_code,
        code,
        retries,
    )


def test_slots_are_shared_out_and_too_many_never_run(ready: Cloud) -> None:
    for name, slots in (("huge", 5), ("first", 3), ("second", 3), ("small", 1)):
        ready.add_task(name, requiredSlots=slots)
    ready.task("small", "running")
    assert [task["state"] for task in ready.tasks()] == ["active", "running", "active", "running"]

    ready.batch.terminate_task("job", "FIRST")

    ready.task("second", "running")
    assert ready.tasks()[0]["state"] == "active"
    assert refusal(lambda: ready.batch.terminate_task("job", "first")) == (409, "TaskCompleted")


def test_terminating_spares_other_sessions_until_the_node_goes(ready: Cloud) -> None:
    # The child leaves the task's session, its environment and, when the task dies, its parent.
    code = "import subprocess as s; p = s.Popen(['sleep', '600'], start_new_session=True, env={});"
    ready.add_task("task", f'"{sys.executable}" -u -c "{code} print(p.pid); p.wait()"')
    daemon = int(ready.output("task"))

    ready.batch.terminate_task("job", "task")
    until(lambda: ready.processes() == [daemon])
    ready.remove_node(ready.node_id())

    assert not is_alive(daemon)


def test_bulk_add_gives_each_task_its_own_result(ready: Cloud) -> None:
    ready.add_task("old")

    results = ready.add_tasks("new", "OLD", "bad id")

    assert results["new"]["status"] == "Success"
    assert (results["OLD"]["status"], results["OLD"]["error"]["code"]) == ("ClientError", "TaskExists")
    assert results["bad id"]["error"]["code"] == "InvalidPropertyValue"
    assert refusal(lambda: ready.add_tasks(*map(str, range(101))))[0] == 400
    assert refusal(lambda: ready.add_tasks("big", command="x" * 2**20)) == (413, "RequestBodyTooLarge")


def test_pages_carry_the_filter_and_the_selection(ready: Cloud) -> None:
    ready.add_tasks(*"abcdefg")
    ready.task("d", "running")
    ready.configure(page_size=2)
    since = datetime.now(timezone.utc).isoformat()
    ready.batch.terminate_task("job", "g")

    def listed(condition: str) -> list[dict]:
        return [task.as_dict() for task in ready.batch.list_tasks("job", filter=condition, select=["id"])]

    assert listed("state eq 'Running' and (id ne 'b' or startswith(id,'x'))") == [{"id": i} for i in "acd"]
    assert [entry["items"] for entry in ready.requests()[-2:]] == [2, 1]
    assert listed(f"stateTransitionTime ge DateTime'{since}'") == [{"id": "g"}]


@pytest.mark.parametrize(
    "condition",
    ["State eq 'active'", "state gt 'active'", "commandLine eq 'x'", "id eq 3", "(id eq 'a'", "id eq '"],
)
def test_filters_that_batch_lacks_are_refused(ready: Cloud, condition: str) -> None:
    assert refusal(lambda: list(ready.batch.list_tasks("job", filter=condition))) == (
        400,
        "InvalidQueryParameterValue",
    )


def test_files_can_be_listed_and_read_in_part(ready: Cloud) -> None:
    ready.run(shell("printf abcdef > 'a b'; ln -s / out"))

    files = {file.name: file for file in ready.batch.list_task_files("job", "task", recursive=True)}

    assert files["wd/a b"].properties.content_length == 6
    assert ready.read("task", "wd/a b", ocp_range="bytes=1-2") == "bc"
    assert ready.batch.get_task_file_properties("job", "task", "wd/a b").content_length == 6
    for outside in ("missing", "wd/out/bin/sh"):
        with pytest.raises(HttpResponseError) as caught:
            ready.read("task", outside)
        assert caught.value.status_code == 404


def test_files_go_after_the_retention_time(ready: Cloud) -> None:
    ready.run("true", constraints={"retentionTime": "PT0S"})

    assert refusal(lambda: list(ready.batch.list_task_files("job", "task"))) == (409, "TaskFilesCleanedup")


def test_failed_task_can_be_reactivated(ready: Cloud) -> None:
    ready.run(shell("cd $AZ_BATCH_NODE_SHARED_DIR; test -e seen || ! touch seen"))

    ready.batch.reactivate_task("job", "task")

    assert ready.task("task", "completed")["executionInfo"]["result"] == "success"
    assert refusal(lambda: ready.batch.reactivate_task("job", "task")) == (409, "TaskSucceeded")


def test_unsupported_things_are_refused_by_name(ready: Cloud) -> None:
    with pytest.raises(HttpResponseError, match="autoStorageContainerName"):
        ready.add_task("task", resourceFiles=[{"autoStorageContainerName": "inputs"}])
    with pytest.raises(HttpResponseError, match=r"\$expand"):
        ready.batch.get_job("job", expand=["stats"])
    with pytest.raises(HttpResponseError, match="GET /jobschedules"):
        list(ready.batch.list_job_schedules())


def test_async_client_is_understood(ready: Cloud) -> None:
    ready.run(shell("echo hi > 'a b'"))
    ready.add_task("other")
    ready.configure(page_size=1)

    async def use() -> tuple[list[str], bytes]:
        async with aio.BatchClient(ready.account.endpoint, ready.credential) as client:
            await client.terminate_task("job", "other")
            await client.update_job("job", models.BatchJobUpdateOptions(priority=1))
            tasks = client.list_tasks("job", filter="creationTime gt DateTime'2020-01-01T00:00:00+00:00'")
            chunks = await client.download_task_file("job", "task", "wd/a b")
            return [task.id async for task in tasks], b"".join([chunk async for chunk in chunks])

    assert asyncio.run(use()) == (["other", "task"], b"hi\n")
