"""Keeps a sweep from going on after one of its inputs in Blob storage has been replaced."""

from collections.abc import Callable
from dataclasses import dataclass

from reef_azbatch.driver.manager import ResourceManager
from reef_azbatch.errors import BadInput
from reef_azbatch.work.sweep.description import file_differences
from reef_azbatch.work.sweep.ledger import Ledger

BLOBS = "blobs.json"


@dataclass(frozen=True)
class BlobVersions:
    versions: dict[str, str]  # By URL.


def check_blobs(
    manager: ResourceManager,
    ledger: Ledger,
    read: Callable[[], BlobVersions | None],
    write: Callable[[BlobVersions], object],
) -> None:
    """Compare the manager's blobs with the record, or make the record if there is nothing yet to mix."""
    if not (now := manager._blob_versions()):
        return
    if not ledger.done or (record := read()) is None:
        write(BlobVersions(now))
        return
    before = record.versions
    for change in file_differences(before, now, before.keys() | now.keys(), "The blob"):
        raise BadInput(
            f"The sweep's results so far come from other inputs. {change} Undo that to resume, or start anew."
        )
