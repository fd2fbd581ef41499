"""Errors, with the status and code that Azure gives them."""

from typing import Any


class ServiceError(Exception):
    def __init__(self, status: int, code: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.details = {name: str(value) for name, value in details.items()}
        self.headers: dict[str, str] = {}


def not_found(kind: str, name: str) -> ServiceError:
    return ServiceError(404, f"{kind}NotFound", f"The specified {kind.lower()} {name!r} does not exist.")


def conflict(code: str, message: str) -> ServiceError:
    return ServiceError(409, code, message)


def invalid_property(name: str, value: object, reason: str) -> ServiceError:
    return ServiceError(
        400,
        "InvalidPropertyValue",
        f"The value of {name} in the request body is invalid: {reason}.",
        PropertyName=name,
        PropertyValue=value,
        Reason=reason,
    )


def invalid_query(name: str, value: object, reason: str) -> ServiceError:
    return ServiceError(
        400,
        "InvalidQueryParameterValue",
        f"The value of the query parameter {name} is invalid: {reason}.",
        QueryParameterName=name,
        QueryParameterValue=value,
        Reason=reason,
    )


def invalid_header(name: str, value: str) -> ServiceError:
    message = f"The value of the header {name} is invalid."
    return ServiceError(400, "InvalidHeaderValue", message, HeaderName=name, HeaderValue=value)


def unsupported(kind: str, name: str) -> ServiceError:
    """`kind` is Operation, Property, QueryParameter or Header. Not 501, which the SDKs would retry."""
    words = "query parameter" if kind == "QueryParameter" else kind.lower()
    message = f"The emulator does not support the {words} {name}."
    return ServiceError(400, f"Unsupported{kind}", message, **{f"{kind}Name": name})


def failure(code: str, message: str, category: str = "UserError", /, **details: str) -> dict[str, Any]:
    """Why a task or a job failed, as Batch shows it."""
    described: dict[str, Any] = {"category": category, "code": code, "message": message}
    if details:
        described["details"] = [{"name": name, "value": value} for name, value in details.items()]
    return described


class TaskError(Exception):
    """A task cannot be set up, or its files cannot be uploaded."""

    def __init__(self, code: str, message: str, category: str = "UserError", /, **details: str) -> None:
        super().__init__(message)
        self.failure = failure(code, message, category, **details)
