"""The values, operators and functions of Batch's autoscale formulas."""

import math
import operator
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from reef_azbatch.emulator.common.times import now, parse_iso

SAMPLE_PERIOD = timedelta(seconds=30)
_DEFAULT_SAMPLE_PERCENT = 70.0
DEALLOCATION_OPTIONS = ("requeue", "terminate", "taskcompletion")
CONSTANTS: dict[str, Any] = {
    **{option: option for option in DEALLOCATION_OPTIONS},
    "TimeInterval_Zero": timedelta(),
    "TimeInterval_Microsecond": timedelta(microseconds=1),
    "TimeInterval_Millisecond": timedelta(milliseconds=1),
    "TimeInterval_Second": timedelta(seconds=1),
    "TimeInterval_Minute": timedelta(minutes=1),
    "TimeInterval_Hour": timedelta(hours=1),
    "TimeInterval_Day": timedelta(days=1),
    "TimeInterval_Week": timedelta(weeks=1),
    "TimeInterval_Year": timedelta(days=365),
}


class FormulaError(Exception):
    def __init__(self, message: str, code: str = "AutoScalingFormulaEvaluationError") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Metric:
    """A variable of the service: its present value, and its samples with the newest last."""

    name: str
    value: float
    samples: Sequence[float]

    def sample(self, extent: Any, *rest: Any) -> list[float]:
        if isinstance(extent, float) and not rest:
            return list(self.samples[max(0, len(self.samples) - int(extent)) :])
        wanted = _DEFAULT_SAMPLE_PERCENT
        if rest and isinstance(rest[-1], float):
            wanted, rest = rest[-1], rest[:-1]
        if (received := self.sample_percent(extent, *rest)) < wanted:
            message = (
                f"Insufficient data from data set: ${self.name} wanted {wanted:g}%, received {received:g}%"
            )
            raise FormulaError(message, "InsufficientSampleData")
        return self._window(extent, *rest)[0]

    def sample_percent(self, *ends: Any) -> float:
        found, possible = self._window(*ends)
        return 100.0 * len(found) / possible if possible else 0.0

    def _window(self, first: Any, second: Any = timedelta()) -> tuple[list[float], int]:
        ages = (now() - end if isinstance(end, datetime) else end for end in (first, second))
        newest, oldest = sorted(max(0, age // SAMPLE_PERIOD) for age in ages)
        return list(self.samples[::-1][newest:oldest][::-1]), oldest - newest


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Metric) else value


def number(value: Any) -> float:
    if not isinstance(found := plain(value), float):
        raise FormulaError(f"A number is needed, not {describe(found)}")
    return found


def describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(describe, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _flat(values: Sequence[Any]) -> list[float]:
    return [number(item) for value in values for item in (value if isinstance(value, list) else [value])]


def _over_all(reduce: Callable[[list[float]], float]) -> Callable[..., float]:
    return lambda *values: float(reduce(_flat(values)))


def _rounding(step: Callable[[float], float]) -> Callable[[Any], float]:
    return lambda value: float(step(number(value)))


def _arithmetic(apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def combine(left: Any, right: Any) -> Any:
        if isinstance(left, list):
            others = right if isinstance(right, list) else [right] * len(left)
            return [apply(item, number(other)) for item, other in zip(left, others, strict=True)]
        if isinstance(left, str) or isinstance(right, str):
            raise FormulaError("Strings can only be compared")
        return apply(left, right)

    return combine


def _comparison(apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], float]:
    def compare(left: Any, right: Any) -> float:
        if isinstance(left, list) or type(left) is not type(right):
            raise FormulaError(f"{describe(left)} cannot be compared with {describe(right)}")
        return float(apply(left, right))

    return compare


def _element(vector: Any, index: Any) -> float:
    if not isinstance(vector, list) or not 0 <= number(index) < len(vector):
        raise FormulaError(f"{describe(plain(vector))} has no element {describe(plain(index))}")
    return number(vector[int(number(index))])


# From the loosest to the tightest.
OPERATORS: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda left, right: float(any([number(left), number(right)]))},
    {"&&": lambda left, right: float(all([number(left), number(right)]))},
    {"==": _comparison(operator.eq), "!=": _comparison(operator.ne)},
    {
        "<": _comparison(operator.lt),
        "<=": _comparison(operator.le),
        ">": _comparison(operator.gt),
        ">=": _comparison(operator.ge),
    },
    {"+": _arithmetic(operator.add), "-": _arithmetic(operator.sub)},
    {"*": _arithmetic(operator.mul), "/": _arithmetic(operator.truediv)},
]
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "avg": _over_all(statistics.fmean),
    "len": _over_all(len),
    "max": _over_all(max),
    "min": _over_all(min),
    "sum": _over_all(sum),
    "ceil": _rounding(math.ceil),
    "floor": _rounding(math.floor),
    "round": _rounding(lambda value: math.floor(value + 0.5)),
    "time": lambda text="": parse_iso(text) if text else now(),
    "val": _element,
}
METHODS: dict[str, Callable[..., Any]] = {
    "Count": lambda metric: float(len(metric.samples)),
    "GetSample": Metric.sample,
    "GetSamplePercent": Metric.sample_percent,
    "GetSamplePeriod": lambda metric: SAMPLE_PERIOD,
}
