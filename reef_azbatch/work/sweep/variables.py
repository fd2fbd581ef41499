"""Tells which variables have changed since an earlier run, without keeping their values."""

import hashlib
import os
import re
import shlex
from collections.abc import Container, Mapping

from reef_azbatch.errors import BadInput

# Such a variable says who may run the sweep, and not what it computes.
CREDENTIAL = re.compile(
    r"(.*_)?(TOKEN|SECRET|SAS|CREDENTIALS?|CONNECTION_STRING|(API|ACCESS|ACCOUNT|SECRET|STORAGE)_KEY(_ID)?)"
    r"|.*PASSWORD",
    re.IGNORECASE,
)


def hashes(env: Mapping[str, str], salt: str) -> dict[str, str]:
    """Slow and short, so that guessing a value is costly and a match among many guesses proves little."""
    return {
        name: hashlib.scrypt(
            os.fsencode(value), salt=os.fsencode(salt + name), n=2**14, r=8, p=1, dklen=4
        ).hex()
        for name, value in env.items()
    }


def changed(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> list[str]:
    """Also those that are new or gone."""
    if old is None or new is None:
        return []
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def refuse_changes(
    old: Mapping[str, str] | None,
    new: Mapping[str, str] | None,
    allowed: Container[str],
    where: str,
    remedy: str,
) -> None:
    if names := [
        name for name in changed(old, new) if name not in allowed and not CREDENTIAL.fullmatch(name)
    ]:
        options = shlex.join(word for name in names for word in ("--allow-env-change", name))
        raise BadInput(
            f"The results {where} come from a run whose --env differs in {', '.join(names)}. Undo that to "
            f"resume, or {remedy}. If the results do not depend on it, add {options}"
        )
