"""What a submitted job keeps in storage, where it outlives the nodes and the Batch job.

docs/jobs.md describes the format. Each record is written once, by one party.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from reef_azbatch.cloud.blobs import Blob
from reef_azbatch.cloud.placement import Head
from reef_azbatch.jobs.account import Account
from reef_azbatch.settings import INPUTS_CONTAINER
from reef_azbatch.storage.layout import LAYOUT, job_blob
from reef_azbatch.storage.records import decode, encode

TASK_ID = Head.DRIVER.value
# In the job's metadata: marks it as submitted, and gives the seconds that its runner may take to start.
SUBMITTED_KEY = "reef-azbatch-submitted"
# No process id starts with a dot, so no output can land here.
FOLDER = ".driver/"
SUBMISSION, CANCEL, OUTCOME = "submission.json", "cancel.json", "outcome.json"
FILES, FAILURE, RUN_PREFIX, LOG_PREFIX = "files.tar", "failure.txt", "run-", "log-"
MANIFEST_FILE = "reef-manifest.json"


@dataclass(frozen=True)
class Input:
    sha256: str
    size: int
    path: str | None  # None for a tar of many files.
    mode: int


@dataclass(frozen=True)
class Manifest:
    """All that the runner needs. It may hold keys, so it is deleted with the job's end."""

    script: str
    arguments: list[str]
    variables: dict[str, str] = field(repr=False)
    settings: dict[str, str] = field(repr=False)
    inputs: list[dict[str, Any]]  # The fields of each `Input`.
    ca: str | None


@dataclass(frozen=True)
class Submission:
    script: str
    submitted: float
    account: str | None = None  # The host of its Batch account; several can share one storage account.


@dataclass(frozen=True)
class Run:
    number: int
    started: float
    node_id: str
    ended_tasks: int  # That the run before had left.


@dataclass(frozen=True)
class Cancel:
    grace: float


@dataclass(frozen=True)
class Outcome:
    ended: float
    exit_code: int | None = None  # After a signal, minus its number. None if the driver did not get to exit.
    signal: str | None = None
    cancelled: bool = False
    error: str = ""
    files_sha256: str | None = None
    removed: list[str] = field(default_factory=list)  # Archives of outputs whose folder the driver removed.
    # For archives whose processes shared an `output_folder`, the name that each had on the driver's disk.
    places: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # A sentence for each link or pipe that was not stored.


Record = Manifest | Submission | Run | Cancel | Outcome
R = TypeVar("R", bound=Record)


def record_blob(job_id: str, name: str) -> Blob:
    return job_blob(job_id, FOLDER + name)


def manifest_blob(job_id: str) -> Blob:
    return Blob(INPUTS_CONTAINER, f"{LAYOUT}/manifests/{job_id}")


def run_name(number: int) -> str:
    return f"{RUN_PREFIX}{number:04}.json"


class Records:
    """The records of one job."""

    def __init__(self, account: Account, job_id: str) -> None:
        self._account = account
        self._job_id = job_id

    async def sizes(self) -> dict[str, int]:
        """Of those that exist, by name, in order."""
        folder = record_blob(self._job_id, "")
        listed = await self._account.blobs.under(folder)
        return {item.blob.name.removeprefix(folder.name): item.size for item in listed}

    async def content(self, name: str) -> bytes | None:
        return await self._account.blobs.read(record_blob(self._job_id, name))

    async def read(self, kind: type[R], name: str) -> R | None:
        content = await self.content(name)
        return None if content is None else decode(kind, content, record_blob(self._job_id, name))

    async def write(self, name: str, record: Record) -> None:
        await self._account.blobs.write(record_blob(self._job_id, name), encode(record))
