"""A detached sweep's secrets. They are sent with each job, and deleted when that job ends."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from reef_azbatch.cloud.blob_urls import BlobUrl
from reef_azbatch.errors import BadInput

_VARIABLE_PREFIX, _SAS_VARIABLE = "REEF_SWEEP_ENV_", "REEF_SWEEP_SAS"


@dataclass(frozen=True)
class Secrets:
    env: dict[str, str] = field(default_factory=dict, repr=False)
    sas: dict[str, str] = field(default_factory=dict, repr=False)  # By the URL that each is for.

    @classmethod
    def of(cls, env: Mapping[str, str], urls: Iterable[BlobUrl | None]) -> "Secrets":
        sas: dict[str, str] = {}
        for url in filter(None, urls):
            if url.sas and sas.setdefault(str(url), url.sas) != url.sas:
                raise BadInput(f"{url} is given with two signatures. Use one that allows both of its uses.")
        return cls(dict(env), sas)

    @classmethod
    def received(cls) -> "Secrets":
        """Take them out of the environment of the sweep's driver."""
        names = [name for name in os.environ if name.startswith(_VARIABLE_PREFIX)]
        env = {name.removeprefix(_VARIABLE_PREFIX): os.environ.pop(name) for name in names}
        return cls(env, json.loads(os.environ.pop(_SAS_VARIABLE, "{}")))

    def variables(self) -> dict[str, str]:
        """The environment variables that carry them to the sweep's driver."""
        own = {_VARIABLE_PREFIX + name: value for name, value in self.env.items()}
        return own | {_SAS_VARIABLE: json.dumps(self.sas)}

    def signed(self, url: str) -> str:
        return f"{url}?{self.sas[url]}" if url in self.sas else url

    def require(
        self, id: str, variables: Iterable[str], urls: Iterable[str], settings: Iterable[str]
    ) -> None:
        """Raises BadInput if a variable or a SAS is missing, or if any missing `settings` are named."""
        missing = [
            *(f"--env {name}=VALUE" for name in variables if name not in self.env),
            *(f"--sas '{url}?SAS'" for url in urls if url not in self.sas),
            *(f"the setting {name}" for name in settings),
        ]
        if missing:
            raise BadInput(
                f"Sweep {id} does not keep its secrets, so resuming it takes them again. "
                f"Give {', '.join(missing)}."
            )
