"""Tells when a call's code reads an environment variable that only the driver has.

None is sent unasked, since it may be a secret. But its absence may change results in silence.
"""

import functools
import logging
import os
import re
from collections.abc import Collection
from types import CodeType

from reef_azbatch.protocol.by_value import with_inner

log = logging.getLogger(__name__)

_LOOK_UP = re.compile(
    rb"""(?:getenv|environ\.get)\(\s*["'](\w+)["']|["'](\w+)["']\s+(?:not\s+)?in\s+\S*environ"""
)
# A node has its own.
_OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER(NAME)?|LOGNAME|SHELL|PWD|TE?MP(DIR)?|TERM|DISPLAY|LANG|TZ|HOSTNAME|VIRTUAL_ENV"
    r"|CUDA_VISIBLE_DEVICES|\w+_NUM_THREADS|(LC|XDG|LD|REEF|AZ_BATCH|CONDA)_\w+|PYTHON\w+"
)


class UnsentVariables:
    def __init__(self, sent: Collection[str]) -> None:
        self._settled = set(sent)

    def check(self, code: bytes | CodeType, where: str) -> None:
        """`code` is a module's source, or that of a function of the script."""
        if names := [name for name in _read_by(code) if name not in self._settled and name in os.environ]:
            self._settled.update(names)
            log.warning(
                "%s reads %s from the environment, and workers do not inherit yours. "
                "To send a variable, name it in env.",
                *(where, ", ".join(names)),
            )


@functools.lru_cache(maxsize=4096)
def _read_by(code: bytes | CodeType) -> list[str]:
    if isinstance(code, bytes):
        names = [(first or second).decode() for first, second in _LOOK_UP.findall(code)]
    else:
        readers = [each for each in with_inner(code) if {"environ", "getenv"} & set(each.co_names)]
        names = [
            text for each in readers for text in each.co_consts if type(text) is str and text.isidentifier()
        ]
    return [name for name in dict.fromkeys(names) if not _OF_THE_MACHINE.fullmatch(name)]
