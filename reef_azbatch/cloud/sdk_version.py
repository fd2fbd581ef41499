"""Refuses a Batch SDK that this library cannot use. It loads no SDK, so it can be asked early."""

import functools

from reef_azbatch.errors import ReefError

MAJOR = 16  # As in pyproject.toml. Each major version has renamed much of the API.


@functools.cache
def check_sdk_version() -> None:
    from importlib import metadata

    try:
        found = metadata.distribution("azure-batch")
    except metadata.PackageNotFoundError:
        return  # A bundled program may have the SDK without its metadata.
    if found.version.partition(".")[0] != str(MAJOR):
        raise ReefError(
            f"Version {MAJOR} of azure-batch is needed, but Python finds {found.version} in "
            f"{found.locate_file('')}, so replace that copy, or give reef-azbatch a virtual environment of "
            "its own."
        )
