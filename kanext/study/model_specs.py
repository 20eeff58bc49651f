"""The tables under a study's `models`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from kanext import models
from kanext.errors import unknown
from kanext.study.fields import Label, Table, named, one_of, plain_text

_MAX_DEPTH = 256
_Width = Annotated[int, Field(gt=0, le=2**20)]
_Name = Annotated[str, one_of("model", models.NAMES)]
# The same network with the KAN layers of one part replaced.
_RIVALS = {
    "kan": ["mlp"],
    "kan_mixer": ["mlp_mixer"],
    "convnet_kan": ["convnet_mlp"],
    "kanconv_mlp": ["convnet_mlp"],
    "kanconv_kan": ["kanconv_mlp"],
}


def _known_or_own(name: str) -> str:
    if name in models.NAMES or re.fullmatch(r"(\w+\.)*(?!py:)\w+:\w+", name):
        return name
    if re.search(r"[:./]", name):
        raise ValueError(f'{name!r} is no "module:function", such as "nets:small" for nets.py')
    raise ValueError(unknown("model", name, models.NAMES))


def _expecting(wanted: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"expected {wanted}, got {value!r}") from None

    return WrapValidator(check)


_Sizes = Annotated[PositiveInt | list[PositiveInt], _expecting("a size, or one for each axis")]
_Match = Annotated[_Name | PositiveInt, _expecting("a model's name or a number of parameters")]


class ModelSpec(Table):
    """A name and the options of `models.create`, or a "module:function" and its `options`."""

    name: Annotated[str, AfterValidator(_known_or_own)]
    label: Label | None = None
    against: Label | None = None
    options: dict[str, JsonValue] | None = None
    widths: Annotated[list[_Width], Field(max_length=_MAX_DEPTH)] | None = None
    basis: str | None = None
    batch_norm: bool | None = None
    patch_size: _Sizes | None = None
    depth: Annotated[int, Field(gt=0, le=_MAX_DEPTH)] | None = None
    match: _Match | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return named(value)

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        if self.is_own and (keys := self._built_in_options()):
            key = next(iter(keys))
            raise ValueError(
                f"your own model's arguments go in a table: options = {{ {key} = ... }}"
            )
        if not self.is_own and self.options:
            raise ValueError(
                f"only your own models take options; {self.name!r} has keys of its own"
            )
        plain_text(self.title)
        return self

    @property
    def is_own(self) -> bool:
        return ":" in self.name

    @property
    def title(self) -> str:
        """The label, or else the name and the options, so that no variant passes for the model."""
        options = (f"{key}={value}".replace(" ", "") for key, value in self.arguments().items())
        return self.label or " ".join([self.name, *options])

    def arguments(self) -> dict[str, Any]:
        return self.options or self._built_in_options()

    def training_defaults(self) -> dict[str, Any]:
        return models.training_defaults("mlp" if self.is_own else self.name)

    def rivals(self, specs: Sequence["ModelSpec"]) -> list[str]:
        """The titles of the models that the report tests this one against."""
        if self.against is not None:
            return [self.against]
        return [spec.title for spec in specs if spec.name in _RIVALS.get(self.name, ())]

    def _built_in_options(self) -> dict[str, Any]:
        return self.dump_key_fields(exclude={"name", "label", "against", "options"})
