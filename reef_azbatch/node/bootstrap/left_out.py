"""Says why a module that the driver has is missing here. It is copied into the user's environment."""

import os
import sys


class _Explainer:
    """Every Python process loads this, so it imports nothing that is not loaded already."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        # A look with `importlib.util.find_spec` must find nothing, and not fail.
        caller = sys._getframe(1).f_back
        if not caller or caller.f_code.co_name != "_find_and_load_unlocked":
            return
        for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
            if os.path.isfile(file := os.path.join(folder, ".reef-left-out")):  # LEFT_OUT_FILE.
                with open(file, encoding="utf-8") as lines:
                    why = dict(line.rstrip("\n").split(" ", 1) for line in lines).get(name.partition(".")[0])
                later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
                if why and not any(finder.find_spec(name, path, target) for finder in later):  # type: ignore[arg-type]
                    raise ModuleNotFoundError(f"No module named {name!r}. {why}", name=name)


sys.meta_path.append(_Explainer)
