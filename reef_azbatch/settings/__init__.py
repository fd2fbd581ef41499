"""Settings: arguments win over the environment, which wins over `reef-azbatch.toml`."""

from reef_azbatch.settings.model import INPUTS_CONTAINER, OUTPUTS_CONTAINER, Settings
from reef_azbatch.settings.parts import Account, Environment, Timeouts

__all__ = ["INPUTS_CONTAINER", "OUTPUTS_CONTAINER", "Account", "Environment", "Settings", "Timeouts"]
