"""The kinds of value that a study file holds."""

import re
from collections.abc import Collection
from fractions import Fraction
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    ValidationInfo,
)

from kanext.errors import unknown

T = TypeVar("T")

MAX_LIST_LENGTH = 10_000


def _fraction(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace(" ", "")
    try:
        # Fraction would expand an exponent, as in "1e-999999999", into an integer.
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        raise ValueError(f'{value!r} is neither a number nor a fraction like "8/255"') from None


def _pixel_units(value: float, info: ValidationInfo) -> float:
    if value > 1 and info.data.get("norm") != "l2":  # so a table lists its norm first
        raise ValueError(f'pixels span 0 to 1, so {value:g} is too large; try "{value:g}/255"')
    return value


def plain_text(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"{name!r} is empty or holds a control character")
    # Spreadsheets in many locales also start a new cell at a semicolon.
    if re.search(r'(^|;)[\s"]*[=+\-@]', name):
        raise ValueError(f"a spreadsheet would run {name!r} as a formula; choose another name")
    return name


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def named(value: object) -> object:
    """A bare name stands for a table with that name."""
    return {"name": value} if isinstance(value, str) else value


def distinct[Item](values: list[Item]) -> list[Item]:
    seen = set()
    for value in values:
        if (text := repr(value)) in seen:  # a table that holds a list is not hashable
            raise ValueError(f"{getattr(value, 'name', value)!r} occurs twice")
        seen.add(text)
    return values


def one_of(kind: str, choices: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(unknown(kind, name, choices))
        return name

    return AfterValidator(check)


Label = Annotated[str, AfterValidator(plain_text)]
Pixels = Annotated[NonNegativeFloat, BeforeValidator(_fraction), AfterValidator(_pixel_units)]
Several = Annotated[
    list[T],
    Field(min_length=1, max_length=MAX_LIST_LENGTH),
    BeforeValidator(_listed),
    AfterValidator(distinct),
]


class Table(BaseModel):
    """A TOML table. Strict, so that `epochs = true` is an error and not 1."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
    # The fields that format version 1 hashed even at their defaults. Never extend it.
    FORMAT_1_FIELDS: ClassVar[str] = ""

    def dump_key_fields(self, exclude: Collection[str] = ()) -> dict[str, Any]:
        """Return the fields to hash into a cell key or a score key.

        A field that was added after format version 1 is omitted at its default, so adding one
        changes no key. Its default must therefore never change, and must mean the old behaviour.
        """
        names = {*self.FORMAT_1_FIELDS.split(), *self.model_dump(exclude_defaults=True)}
        return self.model_dump(include=names - set(exclude))
