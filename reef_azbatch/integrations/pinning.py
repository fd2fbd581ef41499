"""Gives workers the driver's version of a framework, since both ends must speak and unpickle alike."""

import re
from importlib import metadata

from reef_azbatch import BadInput, Settings


def with_own_version(settings: Settings | None, package: str) -> Settings:
    """The settings, with `package` pinned among the requirements if nodes will install only those."""
    if not isinstance(settings, Settings | None):
        raise BadInput("settings must be a Settings, such as Settings.load(path) or Settings.local().")
    settings = settings or Settings.load()
    # A submitted driver's containers have its own environment, unless it asks for another.
    if not settings.with_preset().is_built_on_nodes or settings.shim_command or settings.inherits_environment:
        return settings
    if settings.finds_packages:
        return settings
    chosen = re.compile(rf"{re.escape(package)}\s*(\[.*\])?\s*(==|@)", re.IGNORECASE)
    if any(map(chosen.match, settings.requirements)):
        return settings
    return settings.replace(requirements=(*settings.requirements, f"{package}=={metadata.version(package)}"))
