"""What the driver tells a task to build and run. Batch shows it, so the user's text stays in blobs."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

# Under the task's working folder.
START_SCRIPT, BUILDER = "reef-bootstrap.sh", "reef-bootstrap.pyz"
# In a blob of requirements.
REQUIREMENTS_FILE, CONSTRAINTS_FILE = "requirements.txt", "constraints.txt"
USER_PYTHON = "REEF_USER_PYTHON"  # The interpreter of the user's environment.
USER_PATH = "REEF_USER_PATH"  # Where no environment is built, the folder of the user's modules.


@dataclass(frozen=True)
class EncryptedFiles:
    """An encrypted text. The same text has the same repr, so that a later job finds the environment built."""

    checksum: str  # Of the text itself.
    blob: str = field(repr=False)
    key: str = field(repr=False)  # Random, and used for this one text.


def read_sealed(values: dict[str, Any]) -> dict[str, Any]:
    """A hook for `json.loads` that restores the field `lines`."""
    return values | {"lines": EncryptedFiles(**values["lines"])} if values.get("lines") else values


def apply_key(key: str, data: bytes) -> bytes:
    """Encrypt or decrypt. A bare node has only the standard library, whose one key stream is SHAKE."""
    import hashlib  # It loads OpenSSL, and a shim imports this module.

    stream = hashlib.shake_256(bytes.fromhex(key)).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


class BootstrapVariable:
    """The environment of a task that bootstraps. Its program inherits none of it."""

    PREFIX = "REEF_BOOTSTRAP_"
    PLAN = PREFIX + "PLAN"
    VERSION = PREFIX + "VERSION"  # Of Python, such as 3.12.
    INTERPRETER = PREFIX + "INTERPRETER"  # The one to build on, if the settings name it.


@dataclass(frozen=True)
class Recipe:
    """What an environment is built from. Each blob is named by its SHA-256."""

    package: str  # The blob with the wheel of this package.
    pins: list[str]
    limits: list[str] = field(default_factory=list)  # What the user's requirements must stay within.
    requirements: str | None = None  # A blob.
    modules: str | None = None  # A blob.
    lines: EncryptedFiles | None = None  # The two files of requirements, if they may hold a password.

    @property
    def blobs(self) -> list[str]:
        sealed = self.lines.blob if self.lines else None
        return [blob for blob in (self.package, self.requirements, self.modules, sealed) if blob]


@dataclass(frozen=True)
class Plan:
    module: str
    own: Recipe
    user: Recipe | None
    image: str | None  # Docker images share a node's folders, but cannot share what was built in them.
    links: dict[str, str] = field(repr=False)  # By blob.

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Plan":
        values: dict[str, Any] = json.loads(text, object_hook=read_sealed)
        values |= {name: Recipe(**values[name]) for name in ("own", "user") if values[name]}
        return cls(**values)
