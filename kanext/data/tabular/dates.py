"""A column as timestamps. pandas parses; the order of the rows resolves ambiguous formats."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kanext.data.sets import Array
from kanext.data.tabular.syntax import is_missing
from kanext.data.tabular.table import Column

_MAX_LENGTH = 80
_SAMPLE_SIZE = 50
_NUMERIC_DATE = re.compile(  # 20241231, 31122024 and 12.2024
    r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d|([0-3]\d[0-3]\d|(0?[1-9]|1[0-2])\.)(19|20)\d\d"
)
_TIME_OF_DAY = re.compile(
    r"(?:(?<=\d)T|\s)(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[AP]M)?|\d\d?\s*[AP]M|(?<=T)\d{6})"
    r"\s*([A-Z]{1,5}\b)?\s*([-+]\d\d(?::?\d\d)?)?"
)
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_MONTH_ABBREVIATIONS = {month: month[:3] for month in [*_MONTHS.split(), "SEPT"]}
_QUARTER_STARTS = {"Q1": "JAN", "Q2": "APR", "Q3": "JUL", "Q4": "OCT"}
_TOKEN = re.compile(r"Q[1-4](?!\d)|\d+|[^\W\d]+")
_IGNORED_TOKEN = re.compile(r"ST|ND|RD|TH|AT|OF|[年月日]|(MON|TUE|WED|THU|FRI|SAT|SUN)(\w*DAY)?")
_FORMATS = (
    *("%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d"),
    *("%Y%m%d", "%m%d%Y", "%d%m%Y"),
    *("%Y %b %d", "%b %d %Y", "%d %b %Y", "%b %d %y", "%d %b %y"),
    *("%Y %m", "%m %Y", "%Y %b", "%b %Y", "%b %y", "%y %b", "%b %d", "%d %b"),
)
_REMEDY = "write dates as 2024-12-31 or 2024-12-31 23:59:00+01:00"


class _Interpretation(NamedTuple):
    date_format: str
    timestamps: Array
    is_sorted: bool
    has_known_years: bool


def parse_dates(column: Column) -> Array | None:
    """Return the column as datetime64 in UTC, or None if most of its cells are not dates."""
    cells = column.cells
    if column.is_numeric and not all(map(_NUMERIC_DATE.fullmatch, cells)):
        return None
    sample = [cell for cell in cells[:: -(-len(cells) // _SAMPLE_SIZE)] if not is_missing(cell)]
    sample = [_split_timestamp(cell)[0] for cell in sample]
    if 2 * sum(len(date) > 4 and bool(re.search(r"\d\d", date)) for date in sample) <= len(sample):
        return None
    formats = [each for each in _FORMATS if _parse_days(sample, each).notna().mean() > 0.5]
    if not formats:
        return None

    dates, times, zones = zip(*map(_split_timestamp, cells), strict=True)
    offsets = _parse_times(times, zones)
    parsed = {date_format: _parse_days(dates, date_format) for date_format in formats}
    invalid = min(
        (np.flatnonzero(days.isna() | np.isnat(offsets)) for days in parsed.values()), key=len
    )
    if len(invalid):
        raise column.make_error(
            "has cells that are not dates like the others", invalid.tolist(), _REMEDY
        )
    interpretations = [
        _interpret(days, offsets, date_format)
        for date_format, days in parsed.items()
        if days.notna().all()
    ]
    return _select_interpretation(column, interpretations).timestamps


def _split_timestamp(cell: str) -> tuple[str, str, str]:
    """Return the date as space-separated tokens, the time of day, and the name of its zone."""
    text, time, zone = cell[:_MAX_LENGTH].upper().replace("\u202f", " "), "00:00", ""
    if match := _TIME_OF_DAY.search(text):
        time, zone = match[1].replace(",", "."), match[2] or ""
        if time.isdigit():
            time = f"{time[:2]}:{time[2:4]}:{time[4:]}"
        if match[3]:
            time, zone = f"{time} {match[3]}", ""
        text = f"{text[: match.start()]} {text[match.end() :]}"
    tokens = [token for token in _TOKEN.findall(text) if not _IGNORED_TOKEN.fullmatch(token)]
    tokens = [_MONTH_ABBREVIATIONS.get(t) or _QUARTER_STARTS.get(t) or t for t in tokens]
    return " ".join(tokens), time, zone


def _parse_days(dates: Any, date_format: str) -> Any:
    series = pd.Series(dates, dtype=object)
    if "%y" not in date_format.lower():
        series, date_format = series + " 2000", date_format + " %Y"  # a leap year
    if " " not in date_format:  # pandas would also accept "2020111"
        series = series.where(series.str.len() == 8)
    return pd.DatetimeIndex(pd.to_datetime(series, format=date_format, errors="coerce"))


def _parse_times(times: Any, zones: Any) -> Array:
    """Return the offsets from midnight in UTC, and NaT where the time or its zone is unknown."""
    codes, distinct = pd.factorize(pd.Series(times, dtype=object))
    with warnings.catch_warnings(action="ignore"):
        parsed = pd.to_datetime("2000-01-01 " + distinct, format="mixed", errors="coerce", utc=True)
    offsets: Array = (parsed.tz_localize(None) - pd.Timestamp("2000-01-01")).to_numpy()[codes]
    offsets = offsets.astype("timedelta64[ns]")
    # Names such as CST are ambiguous, but a single zone does not affect the order.
    if len(set(zones) - {""}) > 1:
        offsets[~np.isin(zones, ["", "Z", "UTC", "GMT"])] = np.timedelta64("NaT", "ns")
    return offsets.astype("timedelta64[us]")


def _interpret(days: Any, offsets: Array, date_format: str) -> _Interpretation:
    years = days.year.to_numpy().astype(np.int64)
    if "%y" in date_format:  # each row gets the century that is nearest to the previous row
        unwrapped = np.unwrap(years, period=100).astype(np.int64)
        years = unwrapped + (years - unwrapped)[unwrapped.argmax()]
    months = ((years - 1970) * 12 + days.month.to_numpy() - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (days.day.to_numpy() - 1).astype("timedelta64[D]")
    # By day, so that the repeated hour at the end of daylight saving time does not count.
    steps = np.diff(dates).astype(np.int64)
    is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
    if "%y" in date_format:
        has_known_years = np.ptp(years) < 50 or (is_sorted and np.abs(np.diff(years)).max() <= 10)
    else:
        has_known_years = is_sorted or "%Y" in date_format
    return _Interpretation(date_format, dates + offsets, is_sorted, bool(has_known_years))


def _select_interpretation(column: Column, candidates: list[_Interpretation]) -> _Interpretation:
    in_order = [each for each in candidates if each.is_sorted and each.has_known_years]
    # A leading two-digit year is rare, so it needs the order of the rows as evidence.
    common = [each for each in candidates if each.date_format != "%y %m %d"]
    candidates = in_order or common or candidates
    orders = {each.timestamps.argsort(kind="stable").tobytes() for each in candidates}
    if len(orders) > 1:
        formats = " or ".join(repr(each.date_format) for each in candidates)
        raise column.make_error(f"has ambiguous dates, in the format {formats}", [0, 1], _REMEDY)
    if not candidates[0].has_known_years:
        raise column.make_error("has unsorted dates without a four-digit year", [0, 1], _REMEDY)
    # 01/02/2020 and 01/03/2020 sort alike in both formats; the more regular one has no false gaps.
    return min(candidates, key=lambda each: np.diff(np.sort(each.timestamps)).max())
