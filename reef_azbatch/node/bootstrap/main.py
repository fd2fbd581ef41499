"""Builds the virtual environments of a plan, once on each node, and then becomes the task's program."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import threading
from functools import partial
from pathlib import Path

from reef_azbatch.node.bootstrap.cache import Cache
from reef_azbatch.node.bootstrap.plan import (
    CONSTRAINTS_FILE,
    REQUIREMENTS_FILE,
    USER_PYTHON,
    BootstrapVariable,
    EncryptedFiles,
    Plan,
    Recipe,
    apply_key,
)
from reef_azbatch.node.system.messages import Explained
from reef_azbatch.protocol.contract import ShimExit

ENVIRONMENT, DOWNLOAD = "env", "parcel"  # The kinds of cache entry, as their folders are named.
_RETRY_SECONDS = 35.0
_OURS_FAILED = (
    "The node could not install what reef-azbatch needs. Check that it can reach a package index, or use "
    "a docker_image that has everything, with bootstrap = false."
)
_THEIRS_FAILED = "The node could not install the job's requirements. Correct the setting requirements."
_WITH_LIMITS = " A submitted driver shares its environment with reef-azbatch's own dependencies."
# After the standard library but ahead of site-packages, which is last on the path when this is read.
_MODULES_FIRST = "import sys; sys.path.insert(-1, sys.prefix + '/modules')\n"


def main() -> None:
    plan = Plan.loads(os.environ[BootstrapVariable.PLAN])
    cache = Cache(Path(sys.argv[1]), os.environ["AZ_BATCH_JOB_ID"])
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(BootstrapVariable.PREFIX)
    }
    try:
        with contextlib.ExitStack() as pins:
            environments = Environments(plan, cache, pins)
            python = str(environments.python(plan.own))
            if plan.user:
                variables[USER_PYTHON] = str(environments.python(plan.user))
            # Isolated, so that neither PYTHONPATH nor the working folder can stand in for our packages.
            os.execve(python, [python, "-I", "-m", plan.module], variables)
    except Explained as error:
        print(error, file=sys.stderr)
    except OSError as error:
        print(f"Could not build the environment: {error}. Check the node's disk.", file=sys.stderr)
    sys.exit(ShimExit.MISCONFIGURED)


class Environments:
    def __init__(self, plan: Plan, cache: Cache, pins: contextlib.ExitStack) -> None:
        self._plan = plan
        self._cache = cache
        self._pins = pins
        self._base = os.path.realpath(sys.executable)

    def python(self, recipe: Recipe) -> Path:
        """The interpreter of an environment that stays for as long as the pins do."""
        key = hashlib.sha256(repr((recipe, self._base, sys.version, self._plan.image)).encode()).hexdigest()
        folder = self._pins.enter_context(self._cache.use(ENVIRONMENT, key, partial(self._build, recipe)))
        return folder / "bin/python"

    def _build(self, recipe: Recipe, folder: Path, lock: int) -> None:
        # Imported late, so that a task with nothing to build starts sooner.
        from reef_azbatch.node.bootstrap.installer import Installer

        installer = Installer(self._cache.root, lock)
        self._cache.trim(DOWNLOAD)
        if self._cache.trim(ENVIRONMENT):
            installer.forget_downloads()
        installer.create(folder, self._base)
        python, sources = folder / "bin/python", folder / "sources"
        install = partial(installer.install, python)

        self._unpack(recipe.package, sources / "package")
        # First, so that a project which depends on this package does not look for it on an index.
        install(["--no-deps", *os.listdir(sources / "package")], sources / "package", _OURS_FAILED)
        if recipe.pins:
            install(recipe.pins, sources, _OURS_FAILED)
        if recipe.requirements:
            theirs = sources / "requirements"
            theirs.mkdir()
            self._unpack(recipe.requirements, theirs)
            if recipe.lines:
                self._unseal(recipe.lines, theirs)
            with (theirs / CONSTRAINTS_FILE).open("a", encoding="utf-8") as constraints:
                constraints.writelines(f"{limit}\n" for limit in recipe.limits)
            lines = (theirs / REQUIREMENTS_FILE).read_text(encoding="utf-8").splitlines()
            install(
                ["--no-editable", "-r", REQUIREMENTS_FILE, "-c", CONSTRAINTS_FILE],
                theirs,
                _THEIRS_FAILED + (_WITH_LIMITS if recipe.limits else ""),
                own_index=any(line.startswith("--index-url") for line in lines),
            )
        if recipe.modules:
            self._unpack(recipe.modules, folder / "modules")
            (next(folder.glob("lib/*/site-packages")) / "_reef_modules.pth").write_text(_MODULES_FIRST)
        shutil.rmtree(sources, ignore_errors=True)

    def _unseal(self, sealed: EncryptedFiles, into: Path) -> None:
        download(self._plan.links[sealed.blob], sealed.blob, file := into.with_name("sealed"))
        for name, text in json.loads(apply_key(sealed.key, file.read_bytes())).items():
            (into / name).write_text(text, encoding="utf-8")

    def _unpack(self, blob: str, into: Path) -> None:
        from reef_azbatch.protocol import archive

        def fetch(folder: Path, _lock: int) -> None:
            download(self._plan.links[blob], blob, folder / "tar")

        with self._cache.use(DOWNLOAD, blob, fetch) as folder, (folder / "tar").open("rb") as tar:
            archive.unpack(tar, into)


def download(link: str, sha256: str, target: Path) -> None:
    from reef_azbatch.node.files.storage import Storage

    try:
        Storage(lambda *_: link, _RETRY_SECONDS).download(sha256, target, threading.Event(), sha256)
    except Explained as error:
        raise Explained(
            f"The node could not download the job's code. {error} "
            "If the task's link has expired, or the blob was deleted after the job began, run the job again."
        ) from None
