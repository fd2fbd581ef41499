import asyncio
import os
from datetime import datetime, timedelta, timezone

import pytest
from azure.core import MatchConditions
from azure.storage.blob import BlobClient, ContainerClient, aio, generate_blob_sas, generate_container_sas
from emulator_support import Cloud, refusal

ODD_NAME = "a b/é+%&=(1),'x'"


@pytest.fixture
def files(cloud: Cloud) -> ContainerClient:
    return cloud.storage.create_container("files")


def link(
    files: ContainerClient, name: str, permission: str, *, signed_for: str | None, **fields: object
) -> BlobClient:
    """A client with only a link, which is signed for one blob or else for the container."""
    fields = {"expiry": datetime.now(timezone.utc) + timedelta(hours=1), "permission": permission, **fields}
    fields |= {"account_key": files.credential.account_key}
    if signed_for:
        token = generate_blob_sas(files.account_name, "files", signed_for, **fields)
    else:
        token = generate_container_sas(files.account_name, "files", **fields)
    return BlobClient.from_blob_url(f"{files.get_blob_client(name).url}?{token}", retry_total=0)


@pytest.mark.parametrize("size", [0, 100, 10_000])
def test_blob_round_trip(files: ContainerClient, size: int) -> None:
    data = os.urandom(size)

    blob = files.upload_blob(ODD_NAME, data, metadata={"a_b": "1", "a1": "2"}, validate_content=True)

    assert blob.download_blob(validate_content=True).readall() == data
    properties = blob.get_blob_properties()
    assert (properties.size, properties.metadata) == (size, {"a_b": "1", "a1": "2"})


def test_range_spans_blocks(files: ContainerClient) -> None:
    data = os.urandom(10_000)

    assert files.upload_blob("blob", data).download_blob(4000, 200).readall() == data[4000:4200]


def test_block_list_can_reuse_committed_blocks(files: ContainerClient) -> None:
    blob = files.get_blob_client("blob")
    blob.stage_block("1", b"one")
    blob.commit_block_list(["1"])
    blob.stage_block("2", b"two")

    blob.commit_block_list(["2", "1"])

    assert blob.download_blob().readall() == b"twoone"
    assert refusal(lambda: blob.commit_block_list(["3"])) == (400, "InvalidBlockList")


def test_conditions(files: ContainerClient) -> None:
    blob = files.upload_blob("blob", b"first")
    unchanged = {"etag": blob.get_blob_properties().etag, "match_condition": MatchConditions.IfNotModified}

    assert refusal(lambda: blob.upload_blob(b"second")) == (409, "BlobAlreadyExists")
    blob.upload_blob(b"second", overwrite=True, **unchanged)
    assert refusal(lambda: blob.delete_blob(**unchanged)) == (412, "ConditionNotMet")
    blob.delete_blob()
    assert not blob.exists()


def test_listing(cloud: Cloud, files: ContainerClient) -> None:
    for name in ("a/1", "a/2 <&>", "a/3/x", "b"):
        files.upload_blob(name, b"data", metadata={"name": "value"})

    listed = list(files.list_blobs(name_starts_with="a/", include=["metadata"], results_per_page=1))

    assert [blob.name for blob in listed] == ["a/1", "a/2 <&>", "a/3/x"]
    assert (listed[0].size, listed[0].metadata) == (4, {"name": "value"})
    assert [entry.name for entry in files.walk_blobs()] == ["a/", "b"]
    assert cloud.blobs("files")[-1] == "files/b"


def test_containers(cloud: Cloud, files: ContainerClient) -> None:
    assert refusal(files.create_container) == (409, "ContainerAlreadyExists")
    assert refusal(lambda: cloud.storage.create_container("Bad_Name")) == (400, "InvalidResourceName")
    assert refusal(files.acquire_lease) == (400, "UnsupportedOperation")

    files.delete_container()

    assert refusal(lambda: files.upload_blob("blob", b"")) == (404, "ContainerNotFound")


def test_link_grants_only_what_it_says(files: ContainerClient) -> None:
    creator = link(files, ODD_NAME, "c", signed_for=None)
    creator.upload_blob(b"data")
    hour = timedelta(hours=1)
    now = datetime.now(timezone.utc)

    assert link(files, ODD_NAME, "r", signed_for=ODD_NAME).download_blob().readall() == b"data"
    assert refusal(creator.download_blob) == (403, "AuthorizationPermissionMismatch")
    assert refusal(lambda: creator.upload_blob(b"", overwrite=True)) == (
        403,
        "AuthorizationPermissionMismatch",
    )
    for invalid in (
        link(files, ODD_NAME, "r", signed_for="other"),
        link(files, ODD_NAME, "r", signed_for=None, expiry=now - hour),
        link(files, ODD_NAME, "r", signed_for=None, start=now + hour / 2),
        BlobClient.from_blob_url(creator.url.replace("sp=c", "sp=r")),
    ):
        assert refusal(invalid.download_blob) == (403, "AuthenticationFailed")
    assert refusal(BlobClient.from_blob_url(creator.url.split("?")[0]).download_blob)[0] == 403


def test_log_holds_no_signature(cloud: Cloud, files: ContainerClient) -> None:
    link(files, "blob", "w", signed_for="blob").upload_blob(b"data")

    entry = cloud.requests()[-1]

    assert (entry["operation"], entry["status"], entry["query"]["sp"]) == ("put_blob", 201, "w")
    assert "sig" not in entry["query"]


def test_corrupt_blob_keeps_its_size(cloud: Cloud, files: ContainerClient) -> None:
    blob = files.upload_blob("blob", b"abc")

    cloud.corrupt_blob("files", "blob")

    assert blob.download_blob().readall() == b"a\x9dc"


def test_async_client_is_understood(cloud: Cloud, files: ContainerClient) -> None:
    async def use() -> tuple[list[str], bytes]:
        secret = cloud.account.storage_connection_string
        async with aio.ContainerClient.from_connection_string(secret, "files") as client:
            await client.upload_blob(ODD_NAME, b"data")
            names = [blob.name async for blob in client.list_blobs(name_starts_with="a b/é+")]
            return names, await (await client.download_blob(ODD_NAME)).readall()

    assert asyncio.run(use()) == ([ODD_NAME], b"data")
