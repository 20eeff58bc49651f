"""The options that resolve what a CSV file leaves ambiguous."""

from collections.abc import Sequence
from dataclasses import dataclass

from kanext.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The keyword arguments of `load_table`, which documents them."""

    target: str | None = None
    group: str | None = None
    ignore: Sequence[str] = ()
    include: Sequence[str] = ()
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    labels: str | None = None

    def __post_init__(self) -> None:
        delimiter = self.delimiter
        if delimiter not in (None, "tab") and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise self._make_error("delimiter", "'tab' or one character other than a quote")
        if self.decimal not in (None, ".", ","):
            raise self._make_error("decimal", "'.' or ','")
        if self.header_line is not None and self.header_line < 0:
            raise self._make_error("header_line", "a line number, or 0 for no header")
        if self.labels not in (None, "exact", "normalized"):
            raise self._make_error("labels", "'exact' or 'normalized'")
        for name in ("ignore", "include"):
            if isinstance(getattr(self, name), str):
                raise self._make_error(name, "a list of column names")

    def format_option(self, name: str) -> str:
        """Return an option's name as the user writes it, for error messages."""
        return f"`{name}`"

    def _make_error(self, name: str, expected: str) -> UserError:
        value = getattr(self, name)
        return UserError(f"{self.format_option(name)} must be {expected}, got {value!r}")
