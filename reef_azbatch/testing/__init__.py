"""The emulator for testing drivers. Installing the package also registers this module as a pytest plugin."""

from reef_azbatch.testing.emulator import BatchEmulator

__all__ = ["BatchEmulator"]

try:
    from reef_azbatch.testing.fixtures import batch_emulator
except ModuleNotFoundError as error:
    if error.name != "pytest":
        raise
else:
    __all__ += ["batch_emulator"]
