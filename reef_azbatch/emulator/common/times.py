"""Times and durations as Azure writes them."""

import functools
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime, parsedate_to_datetime

import isodate

FOREVER = "P10675199DT2H48M5.4775807S"
_FOREVER_DAYS = 10675199


def now() -> datetime:
    return datetime.now(timezone.utc)


def iso(time: datetime | None) -> str | None:
    return time.strftime("%Y-%m-%dT%H:%M:%S.%f0Z") if time else None


def http_date(time: datetime) -> str:
    return format_datetime(time, usegmt=True)


def parse_iso(text: str) -> datetime:
    """Raises ValueError. A bare date means its midnight."""
    return _utc_unless_zoned(isodate.parse_datetime(text if "T" in text else f"{text}T00:00:00Z"))


def parse_http_date(text: str) -> datetime:
    """Raises ValueError."""
    return _utc_unless_zoned(parsedate_to_datetime(text))


def _utc_unless_zoned(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


@functools.lru_cache(maxsize=256)
def seconds_in(duration: str) -> float | None:
    """The length of an ISO 8601 duration, or None for Azure's "no limit". Raises ValueError."""
    length = isodate.parse_duration(duration)
    if not isinstance(length, timedelta):
        length = length.tdelta + timedelta(days=float(365 * length.years + 30 * length.months))
    return None if length.days >= _FOREVER_DAYS else float(length.total_seconds())


def duration_of(seconds: float | None) -> str:
    return FOREVER if seconds is None else str(isodate.duration_isoformat(timedelta(seconds=seconds)))
