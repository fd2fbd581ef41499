"""Fetches a blob from storage. No message here holds its link."""

import hashlib
import http.client
import time
import urllib.error
import urllib.request
from pathlib import Path

from reef_azbatch.node.bootstrap.plan import BootstrapFailed

PAUSES = (0, 0.2, 1, 3, 10, 20)
SILENCE_SECONDS = 60
_REMEDIES = {
    403: "The task's link has expired, or the storage account's firewall does not admit the pool.",
    404: "It was deleted after the job began. Run the job again.",
}


def download(link: str, sha256: str, target: Path) -> None:
    for pause in PAUSES:
        time.sleep(pause)
        try:
            if _fetch(link, target) == sha256:
                return
            reason = f"it arrived damaged. If that lasts, delete the blob {sha256} among the inputs."
        except urllib.error.HTTPError as error:
            reason = f"storage answered {error.code}. {_REMEDIES.get(error.code, 'Try again later.')}"
            if error.code < 500 and error.code not in (408, 429):
                break
        except (urllib.error.URLError, ConnectionError, TimeoutError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", type(error).__name__)
            reason = f"{cause}. Check that the pool's network can reach the storage account."
    raise BootstrapFailed(f"The node could not download the job's code: {reason}")


def _fetch(link: str, target: Path) -> str:
    digest = hashlib.sha256()
    with urllib.request.urlopen(link, timeout=SILENCE_SECONDS) as reply, target.open("wb") as file:
        while block := reply.read(1 << 20):
            digest.update(block)
            file.write(block)
    return digest.hexdigest()
