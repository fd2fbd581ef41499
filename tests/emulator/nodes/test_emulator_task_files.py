"""Resource files, output files, application packages and append blobs."""

from pathlib import Path
from typing import Any

import pytest
from azure.batch import models
from azure.storage.blob import ContainerClient
from emulator_support import POOL, QUICKLY, Cloud, failure_of, refusal, shell, until


@pytest.fixture
def inputs(cloud: Cloud) -> ContainerClient:
    container = cloud.storage.create_container("inputs")
    container.upload_blob("a script", b"#!/bin/sh\necho fetched\n")
    return container


def script(cloud: Cloud, permission: str = "r", blob: str = "a%20script", **link: Any) -> list[Any]:
    return [{"httpUrl": cloud.link("inputs", permission, blob, **link), "filePath": "bin/run"}]


def output(url: str, pattern: str, condition: str, **path: str) -> dict[str, Any]:
    return {
        "filePattern": pattern,
        "destination": {"container": {"containerUrl": url, **path}},
        "uploadOptions": {"uploadCondition": condition},
    }


def test_resource_files_land_with_their_modes(ready: Cloud, inputs: ContainerClient) -> None:
    files = [*script(ready), script(ready)[0] | {"filePath": "copy", "fileMode": "0440"}]
    ready.run("bin/run", resourceFiles=files)

    assert ready.read("task") == "fetched\n"
    listed = ready.batch.list_task_files("job", "task", recursive=True)
    modes = {file.name: file.properties.file_mode for file in listed if not file.is_directory}
    assert (modes["wd/bin/run"], modes["wd/copy"]) == ("0o100770", "0o100440")


def test_every_kind_of_task_gets_resource_files(cloud: Cloud, inputs: ContainerClient) -> None:
    task = {"commandLine": "bin/run", "resourceFiles": script(cloud)}
    cloud.add_pool(targetDedicatedNodes=1, startTask=task)
    cloud.add_job(jobManagerTask={"id": "manager", **task}, jobPreparationTask=task, jobReleaseTask=task)
    cloud.job("completed")

    folders = [
        "startup",
        *(f"workitems/job/job-1/{name}" for name in ("manager", "jobpreparation", "jobrelease")),
    ]
    for folder in folders:
        chunks = cloud.batch.download_node_file("pool", cloud.node_id(), f"{folder}/stdout.txt")
        assert b"".join(chunks) == b"fetched\n"


@pytest.mark.parametrize(
    ("link", "code"),
    [
        ({"permission": "w"}, "BlobAccessDenied"),
        ({"seconds": -5}, "BlobAccessDenied"),
        ({"blob": "absent"}, "BlobNotFound"),
    ],
)
def test_failed_download_has_no_exit_code_and_no_retry(
    ready: Cloud, inputs: ContainerClient, link: dict[str, Any], code: str
) -> None:
    task = ready.run("true", resourceFiles=script(ready, **link), constraints={"maxTaskRetryCount": 3})
    assert failure_of(task) == (None, code)
    assert task["executionInfo"]["retryCount"] == 0


def test_rerun_downloads_again(ready: Cloud, inputs: ContainerClient) -> None:
    ready.add_task("task", shell("echo up; sleep 600"), resourceFiles=script(ready))
    until(ready.processes)
    inputs.delete_blob("a script")
    ready.reboot(ready.node_id())
    assert failure_of(ready.task("task", "completed")) == (None, "BlobNotFound")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"httpUrl": "http://127.0.0.1:1/elsewhere/file"}, "UnsupportedProperty"),
        ({"filePath": "a/../../b"}, "InvalidPropertyValue"),
        ({"filePath": "/b"}, "InvalidPropertyValue"),
        ({"fileMode": "rwx"}, "InvalidPropertyValue"),
    ],
)
def test_bad_resource_files_are_refused(ready: Cloud, change: dict[str, str], code: str) -> None:
    assert refusal(lambda: ready.add_task("task", resourceFiles=[script(ready)[0] | change])) == (400, code)


def test_output_files_follow_their_conditions(ready: Cloud) -> None:
    results = ready.storage.create_container("results")
    url = ready.link("results", "w")
    outputs = [
        output(url, "../stdout.txt", "taskcompletion", path="logs/out"),
        output(url, "$AZ_BATCH_TASK_WORKING_DIR/a/**/*.txt", "taskfailure", path="kept"),
        output(url, "../stderr.txt", "tasksuccess"),
    ]
    task = ready.run(
        shell("echo said; mkdir -p a/b; touch a/1.txt a/b/2.txt a/3; exit 3"), outputFiles=outputs
    )

    assert failure_of(task) == (3, "FailureExitCode")
    assert ready.blobs() == ["results/kept/1.txt", "results/kept/b/2.txt", "results/logs/out"]
    assert results.download_blob("logs/out").readall() == b"said\n"


@pytest.mark.parametrize(
    ("permission", "code"), [("r", "FileUploadAccessDenied"), ("w", "FileUploadContainerNotFound")]
)
def test_failed_upload_fails_a_task_that_exited_well(ready: Cloud, permission: str, code: str) -> None:
    outputs = [output(ready.link("absent", permission), "../stdout.txt", "taskcompletion")]
    assert failure_of(ready.run("true", outputFiles=outputs)) == (0, code)


def test_packages_are_installed_once_a_node(cloud: Cloud, tmp_path: Path) -> None:
    for version in ("1.0", "2.0"):
        (tmp_path / "notes").write_text(f"{version}\n")
        cloud.add_application("my-tool", version, tmp_path)
    cloud.add_pool(targetDedicatedNodes=1, applicationPackageReferences=[{"applicationId": "my-tool"}])
    cloud.add_job()
    old = [{"applicationId": "my-tool", "version": "1.0"}]
    cloud.run(
        shell("echo used >> $AZ_BATCH_APP_PACKAGE_my_tool_1_0/notes"),
        "first",
        applicationPackageReferences=old,
    )
    both = "cat $AZ_BATCH_APP_PACKAGE_my_tool/notes $AZ_BATCH_APP_PACKAGE_my_tool_1_0/notes"
    cloud.run(shell(both), applicationPackageReferences=old)

    assert cloud.read("task").split() == ["2.0", "1.0", "used"]


def test_unknown_package_is_refused(ready: Cloud) -> None:
    bad = {"applicationPackageReferences": [{"applicationId": "absent"}]}
    refused = (409, "InvalidApplicationPackageReferences")
    assert refusal(lambda: ready.add_task("task", **bad)) == refused
    assert refusal(lambda: ready.add_pool(id="other", **bad)) == refused

    ready.batch.begin_delete_job("job", **QUICKLY).result()
    auto = {"poolLifetimeOption": "job", "pool": POOL | bad}
    ready.add_job(poolInfo=models.BatchPoolInfo({"autoPoolSpecification": auto}))
    error = ready.job("completed").execution_info.scheduling_error
    assert error.code == "InvalidApplicationPackageReferencesInAutoPool"


def test_append_blob_grows_and_is_read_in_part(cloud: Cloud, inputs: ContainerClient) -> None:
    with ContainerClient.from_container_url(cloud.link("inputs", "racl"), retry_total=0) as linked:
        log = linked.get_blob_client("log")
        log.create_append_blob()
        assert log.download_blob().readall() == b""
        log.append_block(b"one ")
        assert log.append_block(b"two", appendpos_condition=4)["blob_append_offset"] == "4"

        assert log.download_blob(offset=2).readall() == b"e two"
        assert [each.blob_type for each in linked.list_blobs()] == ["BlockBlob", "AppendBlob"]
        assert refusal(lambda: log.append_block(b"two", appendpos_condition=4)) == (
            412,
            "AppendPositionConditionNotMet",
        )
        assert refusal(lambda: linked.get_blob_client("a script").append_block(b"x")) == (
            409,
            "InvalidBlobType",
        )
        assert refusal(lambda: linked.get_blob_client("absent").append_block(b"x")) == (404, "BlobNotFound")
