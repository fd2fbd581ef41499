"""Decides what of this machine's files a node has, besides and within the system's folders."""

import glob
import os
import site
import sys
from pathlib import Path

from reef_azbatch.emulator.rehearsal.bare import base_interpreter

# A stock node has none of these, and they would hide a bootstrap that counts on them.
_NOT_STOCK = (
    *("/usr/local", "/usr/src"),
    *(f"/usr/bin/{name}" for name in ("pip", "pip[0-9]*", "uv", "uvx", "conda", "mamba", "micromamba")),
    "/usr/lib*/python3*/*-packages/pip",
)
_CERTIFICATES = ("/usr/local/share/ca-certificates", "/var/lib/ca-certificates")  # /etc/ssl links to these.


def shown() -> list[str]:
    """The interpreter, without the programs that were installed beside it."""
    prefixes = {sys.base_prefix, os.path.realpath(sys.base_prefix)}
    folders = [os.path.join(prefix, name) for prefix in prefixes for name in ("lib", "lib64", "include")]
    return [path for path in (base_interpreter(), *folders, *_CERTIFICATES) if os.path.exists(path)]


def hidden() -> list[str]:
    """What is covered up where it lies in a folder that nodes have."""
    paths = [path for pattern in _NOT_STOCK for path in glob.glob(pattern)]
    paths += site.getsitepackages([sys.base_prefix, os.path.realpath(sys.base_prefix)])
    return paths + [str(folder) for folder in _drivers_folders() if _is_inside_system(folder)]


def _drivers_folders() -> list[Path]:
    folders = [os.path.expanduser("~"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    folders += [os.environ.get("TMPDIR", "")] + ([sys.prefix] if sys.prefix != sys.base_prefix else [])
    try:
        here = Path.cwd()
    except FileNotFoundError:
        pass
    else:
        projects = [folder for folder in here.parents if (folder / "pyproject.toml").exists()]
        folders += map(str, [here, *projects])
    return [Path(folder).resolve() for folder in folders if os.path.isabs(folder)]


def _is_inside_system(folder: Path) -> bool:
    """A system account's home can be /usr/sbin, and anyone can work in /usr/lib."""
    whole = folder.parent == Path("/usr") and folder.name.startswith(
        ("bin", "sbin", "lib", "share", "include")
    )
    return len(folder.parts) > 2 and folder.parts[1] in ("usr", "etc") and not whole
