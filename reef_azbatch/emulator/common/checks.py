"""A small vocabulary for describing request bodies.

A check takes a property's name and value. It returns the value in the form that Azure would show,
defaults filled in, or raises the error that Azure would give.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reef_azbatch.emulator.common.errors import ServiceError, invalid_property, unsupported
from reef_azbatch.emulator.common.times import duration_of, seconds_in

Check = Callable[[str, Any], Any]


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise invalid_property(name, value, "it must be a string with no NUL in it")
    return value


def matching(pattern: str, reason: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not re.fullmatch(pattern, text(name, value), re.DOTALL):
            raise invalid_property(name, value, reason)
        return value

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise invalid_property(name, value, "it must be true or false")
    return value


def integer(low: int, high: int = 2**31 - 1) -> Check:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,10}", value):
            value = int(value)  # `az` sends numbers in quotes, and Azure takes them.
        if type(value) is not int or not low <= value <= high:
            raise invalid_property(name, value, f"it must be a whole number from {low} to {high}")
        return value

    return check


def choice(*options: str) -> Check:
    """Read in any case, and shown in the case given here."""
    spellings = {option.lower(): option for option in options}

    def check(name: str, value: Any) -> Any:
        if text(name, value).lower() not in spellings:
            raise invalid_property(name, value, f"it must be one of {', '.join(options)}")
        return spellings[value.lower()]

    return check


def only(supported: bool | str) -> Check:
    """A property of which the emulator implements a single value."""

    def check(name: str, value: Any) -> Any:
        if str(value).lower() != str(supported).lower():
            raise unsupported("Property", f"{name}={value}")
        return supported

    return check


def duration(at_least: float = 0, at_most: float | None = None) -> Check:
    def check(name: str, value: Any) -> Any:
        try:
            seconds = seconds_in(text(name, value))
        except (ValueError, OverflowError):
            raise invalid_property(name, value, "it must be an ISO 8601 duration") from None
        if seconds is not None and seconds < at_least:
            raise invalid_property(name, value, f"it must be at least {at_least:g} seconds")
        if at_most is not None and (seconds is None or seconds > at_most):
            raise invalid_property(name, value, f"it must be at most {at_most:g} seconds")
        return duration_of(seconds)

    return check


def array(item: Check, at_most: int | None = None) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, list):
            raise invalid_property(name, type(value).__name__, "it must be a list")
        if at_most is not None and len(value) > at_most:
            raise invalid_property(name, f"{len(value)} items", f"it may hold {at_most} at most")
        return [item(name, element) for element in value]

    return check


@dataclass(frozen=True)
class Property:
    check: Check
    is_required: bool = False
    default: Any = None


def required(check: Check) -> Property:
    return Property(check, is_required=True)


def default(value: Any, check: Check) -> Property:
    return Property(check, default=value)


def record(**fields: Check | Property) -> Check:
    """A JSON object. A property given as a bare check may be left out."""
    known = {key: each if isinstance(each, Property) else Property(each) for key, each in fields.items()}
    defaults = {key: each.default for key, each in known.items() if each.default is not None}

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ServiceError(400, "InvalidRequestBody", f"The {name} must be a JSON object.")
        # The SDK sends `odata.metadata` back with a resource that it has read.
        given = {key: item for key, item in value.items() if item is not None and key != "odata.metadata"}
        for key, item in given.items():
            if key not in known and item != []:  # An empty list asks for nothing.
                raise unsupported("Property", key)
        for key, each in known.items():
            if each.is_required and key not in given:
                raise missing(key)
        return {key: known[key].check(key, item) for key, item in (defaults | given).items() if key in known}

    return check


def missing(name: str) -> ServiceError:
    return ServiceError(400, "MissingRequiredProperty", f"The property {name} is missing.", PropertyName=name)
