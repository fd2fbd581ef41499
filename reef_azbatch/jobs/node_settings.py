"""Chooses a submitted driver's settings, including how it signs in."""

from pathlib import Path

from reef_azbatch.errors import SettingsError
from reef_azbatch.settings import Settings

_WITH_IDENTITY = "name an existing pool that has a managed identity (pool_id)"


def settings_for_node(
    settings: Settings, job_id: str, identities: tuple[str, ...], storage_url: str, *, send_keys: bool
) -> Settings:
    """Raises SettingsError if the driver could not sign in, or only with keys that it may not have."""
    results = settings.results_dir
    # These describe this machine, not the node.
    changes = {
        "in_job": job_id,
        "route": "auto",
        "bind_address": None,
        "advertise_address": None,
        "ca_file": None,
        "credential": None,
        "entra": False,
        "journal": bool(settings.journal),
        "results_dir": Path("reef-results") if results.anchor or ".." in results.parts else results,
    }
    tokens_can_travel = storage_url.startswith("https:")
    if identities and tokens_can_travel:
        return settings.replace(
            **changes,
            managed_identity=next((i for i in identities if i == settings.managed_identity), identities[0]),
            storage_url=storage_url,
            access_key=None,
            storage_connection_string=None,
        )
    lack = "a pool that reef-azbatch creates cannot have a managed identity"
    if identities:
        lack = "the pool's managed identity is of no use with storage that is not on https"
    elif settings.pool_id:
        lack = f"pool {settings.pool_id!r} has no managed identity"
    problem = f"A submitted driver must sign in to Batch and storage from its node, and {lack}."
    if not (settings.account and settings.access_key and settings.storage_connection_string):
        raise SettingsError(
            f"{problem} Nor are there keys to send. Either {_WITH_IDENTITY}, or set AZURE_BATCH_ACCOUNT, "
            "AZURE_BATCH_ACCESS_KEY and AZURE_STORAGE_CONNECTION_STRING, and add --send-keys."
        )
    if not send_keys:
        raise SettingsError(
            f"{problem} Either {_WITH_IDENTITY}, or add --send-keys (send_keys=True) to send both account "
            "keys to the node. Whoever can read the job's tasks, or run on its pool, can then get them."
        )
    if settings.subnet_id:
        raise SettingsError(
            f"{problem} Keys will not do either, since Batch manages a pool in a subnet only for a caller "
            f"with a token. Remove subnet_id, or {_WITH_IDENTITY}."
        )
    return settings.replace(**changes, managed_identity=None, storage_url=None)
