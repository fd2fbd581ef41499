"""Explains why a framework's worker could not load a task."""

import pickle


def explain(error: BaseException) -> Exception:
    """The error for the task to fail with."""
    explained: Exception
    if isinstance(error, ModuleNotFoundError):
        explained = ModuleNotFoundError(
            f"The worker cannot load the task: {str(error).rstrip('.')}. Code of yours that was not sent "
            "goes in the setting `modules`, and a package in `requirements` if that is set.",
            name=error.name,
        )
    else:
        explained = pickle.UnpicklingError(
            f"The worker cannot load the task: {error!r}. Check that the settings `modules` and "
            "`requirements` give it the same code and versions as the driver has."
        )
    explained.__cause__ = error
    return explained
