"""The variables of the setting `env_file`."""

import io
import logging
import os
from collections.abc import Mapping

from reef_azbatch.errors import SettingsError
from reef_azbatch.settings import Settings, submitted
from reef_azbatch.settings.parts import ACCOUNT_VARIABLES, VARIABLE_PREFIX
from reef_azbatch.settings.sources import FILES_READ, KEYS_LOADED

log = logging.getLogger(__name__)
MAX_BYTES = 1 << 20


def with_env_file(settings: Settings, env: Mapping[str, str] | None) -> Mapping[str, str] | None:
    """The file's variables, under those of `env`."""
    if not isinstance(env, Mapping | None):
        return env  # For its own check to refuse.
    if (file := settings.env_file) is None:
        return submitted.file_variables() | dict(env or {})
    from dotenv import dotenv_values, parser

    try:
        with file.open("rb") as opened:
            text = (content := opened.read(MAX_BYTES + 1)).decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise SettingsError(f"Cannot read the env_file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{file} is not UTF-8 text. Save it again with UTF-8 as the encoding.") from None
    if len(content) > MAX_BYTES:
        raise SettingsError(f"{file} is past the limit of 1 MiB for variables. Ship large data as a file.")
    for line in parser.parse_stream(io.StringIO(text)):
        if line.error or (line.key and line.value is None and line.key not in os.environ):
            blank = line.original.string[: -len(line.original.string.lstrip())].count("\n")
            raise SettingsError(f"Line {line.original.line + blank} of {file} is not NAME=VALUE. Correct it.")
    FILES_READ.add(file.resolve())
    parsed = dotenv_values(stream=io.StringIO(text)).items()
    values = {name: os.environ[name] if value is None else value for name, value in parsed}
    if ours := [name for name, value in values.items() if _is_ours(name, value)]:
        log.warning(
            "Not sent from %s, since they belong to the driver: %s. To send one, name it in env.",
            file,
            ", ".join(ours),
        )
    return {name: value for name, value in values.items() if name not in ours} | dict(env or {})


def _is_ours(name: str, value: str) -> bool:
    """One file often holds both the program's secrets and the keys of the account that runs it."""
    is_setting = name.startswith(VARIABLE_PREFIX) or (name in ACCOUNT_VARIABLES.values() and "BATCH" in name)
    return is_setting or any(key in os.fsencode(value) for key in tuple(KEYS_LOADED))
