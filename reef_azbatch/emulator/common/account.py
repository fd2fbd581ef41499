"""What a client needs to reach a running emulator."""

from dataclasses import dataclass, field

CONTROL_PREFIX = "/_control/"  # It cannot be the name of a Batch collection or of a storage account.


class EmulatorError(Exception):
    """The emulator could not start, could not be reached, or refused a control call."""


@dataclass(frozen=True)
class Account:
    """The address and keys of one run of the emulator. The keys are new at each start."""

    endpoint: str
    name: str
    key: str = field(repr=False)
    storage_connection_string: str = field(repr=False)
    ca_file: str | None = None  # With TLS, the only certificate that a client needs to trust.

    @property
    def storage_url(self) -> str:
        """The Blob service's address, with no closing slash."""
        return self.storage_connection_string.partition("BlobEndpoint=")[2].partition(";")[0]

    def environment(self) -> dict[str, str]:
        """The account as the four variables that `az` reads."""
        return {
            "AZURE_BATCH_ENDPOINT": self.endpoint,
            "AZURE_BATCH_ACCOUNT": self.name,
            "AZURE_BATCH_ACCESS_KEY": self.key,
            "AZURE_STORAGE_CONNECTION_STRING": self.storage_connection_string,
        }
