"""The tables under a study's `datasets`, and the way from each to its data."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from kanext import data
from kanext.data import DataError, Dataset
from kanext.data.folders import SIZE
from kanext.data.tabular.options import TableOptions
from kanext.errors import unknown
from kanext.study.fields import Label, Several, Table, named

_Text = Annotated[str, Field(min_length=1)]
_TABLE_ENDINGS = (".csv", ".tsv")
_TABLE_KEYS = {field.name for field in fields(TableOptions)}
_KEYS = {"an image folder": {"size"}, "a table": _TABLE_KEYS}


class DatasetSpec(Table):
    name: Label
    path: _Text | None = None
    epochs: PositiveInt | None = None
    validation: Annotated[float, Field(gt=0, le=0.5)] | None = None
    size: Annotated[int, Field(ge=1, le=1024)] | None = None
    target: _Text | None = None
    group: _Text | None = None
    ignore: Several[str] | None = None
    include: Several[str] | None = None
    delimiter: _Text | None = None
    decimal: Literal[".", ","] | None = None
    header_line: NonNegativeInt | None = None
    labels: Literal["exact", "normalized"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return named(value)

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if self.path is None and self.name not in (known := [*data.BUILT_IN, *data.SOURCES]):
            raise ValueError(
                f"{self.name!r} needs a path ({unknown('data set', self.name, known)})"
            )
        return self

    def locate(self, folder: Path, *, download: bool = False) -> list[Path]:
        """Its files or its one folder; nothing if it is built in. Paths start at `folder`."""
        if self.path is None and self.name in data.BUILT_IN:
            return []
        place = folder / data.expand_home(self.path or self.name)
        if place.is_dir() and any(place.iterdir()):
            return [place.resolve()]
        if files := data.find_files(self.path or f"{self.name}*.npz", folder):
            return [file.resolve() for file in files]
        if self.name not in data.SOURCES or place.suffix in (".npz", *_TABLE_ENDINGS):
            raise DataError(f"no file matches {place}.{self._hint(folder)}")
        if not download:
            raise DataError(
                f"it is not in {place}{'' if self.path else f' or {place}*.npz'}. "
                f"{data.SOURCES[self.name].advice(place)}{self._hint(folder)}"
            )
        data.download(self.name, place)
        return [place.resolve()]

    def load(self, found: list[Path]) -> Dataset:
        dataset = self._read(found)
        return data.with_validation(dataset, self.validation) if self.validation else dataset

    def _read(self, found: list[Path]) -> Dataset:
        if found and found[0].is_dir():
            self._only_keys_of("an image folder")
            if any(found[0].glob("*.npz")) and not any(p.is_dir() for p in found[0].iterdir()):
                pattern = str(Path(self.path or self.name, "*.npz"))
                raise DataError(f"That is a folder of .npz files; name them, as in {pattern!r}")
            return data.load_folder(found[0], self.size or SIZE, self.name)
        if found and found[0].suffix.lower() in _TABLE_ENDINGS:
            self._only_keys_of("a table")
            if len(found) > 1:
                raise DataError(
                    f"{len(found)} tables match; join them into one, "
                    'with a column "split" that says "train" or "test"'
                )
            return data.load_table(
                found[0], **self.model_dump(include=_TABLE_KEYS, exclude_none=True)
            )
        self._only_keys_of("arrays")
        if archives := [file for file in found if file.suffix.lower() in (".zip", ".tar", ".gz")]:
            raise DataError(f"{archives[0]} is an archive; unpack it and give its folder")
        try:
            return data.load_npz(found) if found else data.BUILT_IN[self.name]()
        except DataError as error:
            if all(file.suffix.lower() == ".npz" for file in found):
                raise
            raise DataError(
                f"a table must be saved as {' or '.join(_TABLE_ENDINGS)}; any other file is read "
                f"as .npz arrays, and {error}"
            ) from error

    def _only_keys_of(self, kind: str) -> None:
        for other, keys in _KEYS.items():
            if other != kind and (given := keys & self.model_fields_set):
                raise DataError(f"the key {min(given)!r} is for {other}, but this is not one")

    def _hint(self, folder: Path) -> str:
        path = data.expand_home(self.path or self.name)
        if path.is_absolute():
            return ""
        if folder.resolve() != Path.cwd() and (path.is_dir() or data.find_files(str(path), Path())):
            return " It matches in the working directory: pass `--data .` to use that."
        return " Relative paths start at the study file's folder, or at --data FOLDER."
