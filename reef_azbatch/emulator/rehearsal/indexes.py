"""Where this machine finds packages, which is all that a rehearsal's nodes learn from it."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

_INDEX_VARIABLE = re.compile(
    r"PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|NO_INDEX|TRUSTED_HOST|CERT|CLIENT_CERT)"
    r"|UV_(INDEX|DEFAULT_INDEX|INDEX_URL|EXTRA_INDEX_URL|INDEX_STRATEGY|INDEX_\w+_(USERNAME|PASSWORD))"
    r"|UV_(FIND_LINKS|NO_INDEX|OFFLINE|INSECURE_HOST|NATIVE_TLS|SYSTEM_CERTS|PYTHON_INSTALL_MIRROR)"
    r"|(CONDA|MAMBA)_(CHANNEL_ALIAS|SSL_VERIFY|SSL_NO_REVOKE)"
    r"|SSL_(CERT_FILE|CERT_DIR|CLIENT_CERT)|(REQUESTS|CURL)_CA_BUNDLE|GIT_SSL_CA(INFO|PATH)"
)
_PROXY_VARIABLE = re.compile(r"(?i:(https?|all|no)_proxy)")
DEFAULT_PORTS = {"http": 80, "https": 443}


def index_variables(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value and _INDEX_VARIABLE.fullmatch(name)}


def proxy_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PROXY_VARIABLE.fullmatch(name)}


@dataclass
class Places:
    paths: set[str] = field(default_factory=set)
    servers: set[tuple[str, int]] = field(default_factory=set)


def places_in(values: Iterable[str]) -> Places:
    """The files, folders and servers that these values name. Each value may be a list."""
    places = Places()
    for value in values:
        for item in {value, *value.split(","), *value.split(os.pathsep), *re.split(r"[\s,]+", value)}:
            with contextlib.suppress(ValueError):  # Not a URL after all.
                url = urlsplit(re.sub(r"^[\w.-]+=", "", item))  # uv lets an index have a name.
                path = unquote(url.path) if url.scheme == "file" else item
                if url.scheme in DEFAULT_PORTS and url.hostname:
                    places.servers.add((url.hostname, url.port or DEFAULT_PORTS[url.scheme]))
                elif re.match(r"/[^/]", path) and os.path.exists(path):
                    places.paths.add(os.path.normpath(path))
    return places
