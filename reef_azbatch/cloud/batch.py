"""The connection to a Batch account."""

import logging
import time
from email.utils import parsedate_to_datetime
from typing import Any

from azure.core.credentials import AzureNamedKeyCredential

from reef_azbatch.cloud.calls import client_options
from reef_azbatch.cloud.credentials import Tokens
from reef_azbatch.cloud.sdk import BatchClient
from reef_azbatch.settings import Account

# The SDK logs a traceback for each error reply that is not JSON, as every refused HEAD is.
logging.getLogger("azure.batch._utils.model_base").addFilter(
    lambda record: "failsafe deserialization" not in record.getMessage()
)


class Batch:
    def __init__(self, account: Account, tokens: Tokens) -> None:
        self.account = account
        self._clock_offset = 0.0
        credential: Any = tokens
        if not account.uses_entra:
            credential = AzureNamedKeyCredential(account.account or "", account.access_key or "")
        self.client = BatchClient(
            account.endpoint or "",
            credential,
            raw_response_hook=self._read_clock,
            **client_options(account),
        )

    def now(self) -> float:
        """The time by the service's clock, up to a second or so early."""
        return time.time() + self._clock_offset

    async def close(self) -> None:
        await self.client.close()

    def _read_clock(self, reply: Any) -> None:
        if date := reply.http_response.headers.get("Date"):
            self._clock_offset = parsedate_to_datetime(date).timestamp() - time.time()
