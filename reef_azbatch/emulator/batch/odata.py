"""`$filter`, `$select` and paging, within the limits that Batch sets."""

import base64
import operator
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from reef_azbatch.emulator.common.errors import invalid_query
from reef_azbatch.emulator.common.times import parse_iso
from reef_azbatch.emulator.nodes.model import Json

EQUALITY = ("eq", "ne")
ORDER = (*EQUALITY, "gt", "ge", "lt", "le")
PREFIX = (*ORDER, "startswith")

Predicate = Callable[[Any], bool]
_TOKEN = re.compile(r"(?i:datetime)?'(?:[^']|'')*'|[(),]|[^\s(),']+|\S")
_MAX_TOKENS = 600  # Keeps brackets within the interpreter's recursion limit.


@dataclass(frozen=True)
class Filterable:
    read: Callable[[Any], Any]
    kind: type
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Collection:
    """One kind of resource, as lists see it."""

    name: str
    key: Callable[[Any], str]
    render: Callable[[str, Any], Json]
    filterable: Mapping[str, Filterable]
    properties: str = ""  # The names that `$select` takes, between blanks.


def page(
    collection: Collection, items: Iterable[Any], query: Mapping[str, str], page_size: int
) -> tuple[list[Any], str | None]:
    """The items of the page that `query` asks for, and the skip token of the next if there is one."""
    limit = query.get("maxresults", "1000")
    if not re.fullmatch(r"[0-9]{1,4}", limit) or not 1 <= int(limit) <= 1000:
        raise invalid_query("maxresults", limit, "it must be from 1 to 1000")
    size = min(int(limit), page_size)
    if "$skiptoken" in query:
        last = _read_token(query["$skiptoken"])
        items = (item for item in items if collection.key(item) > last)
    if query.get("$filter"):
        items = filter(_Parser(query["$filter"], collection.filterable).parse(), items)
    found = sorted(items, key=collection.key)
    if len(found) <= size:
        return found, None
    last_key = collection.key(found[size - 1]).encode(errors="surrogateescape")
    # The characters of a real token, which clients must carry through their encoding unharmed.
    return found[:size], f"WATV2:^/{base64.urlsafe_b64encode(last_key).decode()}:1$1"


def _read_token(token: str) -> str:
    match = re.fullmatch(r"WATV2:\^/((?:[\w-]{4})*(?:[\w-]{2}==|[\w-]{3}=)?):1\$1", token, re.ASCII)
    if not match:
        raise invalid_query("$skiptoken", token, "it is not from a link that this service gave")
    return base64.urlsafe_b64decode(match[1]).decode(errors="surrogateescape")


def selector(collection: Collection, query: Mapping[str, str]) -> Callable[[Json], Json]:
    if not query.get("$select"):
        return lambda rendered: rendered
    names = {name.strip() for name in query["$select"].split(",")}
    if unknown := names - set(collection.properties.split()):
        raise invalid_query("$select", query["$select"], f"{min(unknown)!r} is not a top-level property")
    return lambda rendered: {name: value for name, value in rendered.items() if name in names}


class _Parser:
    def __init__(self, text: str, filterable: Mapping[str, Filterable]) -> None:
        self._text = text
        self._filterable = filterable
        self._tokens: deque[str] = deque(_TOKEN.findall(text))

    def parse(self) -> Predicate:
        try:
            if len(self._tokens) > _MAX_TOKENS or self._tokens.count("(") > _MAX_TOKENS // 4:
                raise ValueError("it is too long")
            predicate = self._alternatives()
            if self._tokens:
                raise ValueError(f"{self._tokens[0]!r} is unexpected")
        except ValueError as error:
            raise invalid_query("$filter", self._text, str(error)) from None
        return predicate

    def _alternatives(self) -> Predicate:
        parts = [self._conjunction()]
        while self._accept("or"):
            parts.append(self._conjunction())
        return parts[0] if len(parts) == 1 else lambda item: any(part(item) for part in parts)

    def _conjunction(self) -> Predicate:
        parts = [self._term()]
        while self._accept("and"):
            parts.append(self._term())
        return parts[0] if len(parts) == 1 else lambda item: all(part(item) for part in parts)

    def _term(self) -> Predicate:
        if self._accept("("):
            inner = self._alternatives()
            self._take(")")
            return inner
        if self._accept("startswith"):
            _, name, _, literal, _ = (self._take(token) for token in ("(", None, ",", None, ")"))
            return self._comparison(name, "startswith", literal)
        return self._comparison(self._take(), self._take(), self._take())

    def _comparison(self, name: str, verb: str, literal: str) -> Predicate:
        field = self._filterable.get(name)
        if field is None:
            raise ValueError(f"this list cannot be filtered by {name!r}")
        if verb not in field.operators:
            raise ValueError(f"{name} does not take the operator {verb!r}")
        wanted = _value_of(literal, field.kind)
        compare = str.startswith if verb == "startswith" else getattr(operator, verb)

        def holds(item: Any) -> bool:
            value = field.read(item)
            if value is None:
                return verb == "ne"
            return bool(compare(value.lower() if field.kind is str else value, wanted))

        return holds

    def _accept(self, token: str) -> bool:
        if self._tokens and self._tokens[0] == token:
            return bool(self._tokens.popleft())
        return False

    def _take(self, expected: str | None = None) -> str:
        if not self._tokens or expected not in (None, self._tokens[0]):
            raise ValueError(f"{expected or 'a term'} is missing")
        return self._tokens.popleft()


def _value_of(literal: str, kind: type) -> Any:
    if kind is str and re.fullmatch(r"'.*'", literal):
        return literal[1:-1].replace("''", "'").lower()
    if kind is datetime and (match := re.fullmatch(r"(?i:datetime)'(.*)'", literal)):
        return parse_iso(match[1])
    if kind is int and re.fullmatch(r"-?[0-9]+", literal):
        return int(literal)
    if kind is bool and literal in ("true", "false"):
        return literal == "true"
    raise ValueError(f"{literal} is not a {kind.__name__} literal")
