"""The one importer of the Batch SDK, so that a wrong version is told before it fails in some obscure way."""

from reef_azbatch.cloud.sdk_version import check_sdk_version

check_sdk_version()

from azure.batch import models  # noqa: E402
from azure.batch.aio import BatchClient  # noqa: E402

__all__ = ["BatchClient", "models"]
