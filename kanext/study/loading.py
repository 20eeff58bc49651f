"""Read a study file or a preset, and name every mistake in it."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kanext.errors import UserError, unknown
from kanext.study.attack_specs import ATTACKS
from kanext.study.dataset_specs import DatasetSpec
from kanext.study.fields import Table
from kanext.study.model_specs import ModelSpec
from kanext.study.schema import SlurmSpec, Study
from kanext.study.training_specs import TRAININGS, AugmentSpec

_PRESETS = Path(__file__).parent / "presets"
_MAX_FILE_BYTES = 2**20
# The lists whose tables are told apart by their name.
_KINDS: dict[str, Mapping[str, type[Table]]] = {"attacks": ATTACKS, "trainings": TRAININGS}


def load(source: str) -> tuple[Study, Path]:
    """The study in the file or preset `source`, and the folder where its relative paths start."""
    presets = {file.stem: file for file in sorted(_PRESETS.glob("*.toml"))}
    file = Path(source)
    if file.is_file():
        folder = file.absolute().parent
    elif source in presets:
        file, folder = presets[source], Path.cwd()
    else:
        raise UserError(f"{source} is not a file ({unknown('preset', source, presets)})")
    if (size := file.stat().st_size) > _MAX_FILE_BYTES:
        raise UserError(f"{source} has {size:,} bytes; a study file may have {_MAX_FILE_BYTES:,}")
    try:
        text = file.read_text("utf-8-sig")
        return Study.model_validate(tomllib.loads(text)), folder
    except RecursionError:
        raise UserError(f"{source} nests its lists or tables too deeply") from None
    except tomllib.TOMLDecodeError as error:
        bare = re.search(r"^[^#\n]*?[=\[,]\s*+([\d.]++ *+/ *\d+)", text, re.MULTILINE)
        hint = f'. A fraction needs quotes: "{bare[1]}"' if bare else ""
        raise UserError(f"{source} is not valid TOML: {error}{hint}") from error
    except ValidationError as error:
        mistakes = "".join(f"\n  {_explain(mistake)}" for mistake in error.errors())
        raise UserError(f"{source} is not a valid study:{mistakes}") from error
    except ValueError as error:  # not UTF-8, or an integer with thousands of digits
        raise UserError(f"{source} is not valid TOML: {error}") from error


def _explain(mistake: Mapping[str, Any]) -> str:
    """One of pydantic's errors, in the words of the study file."""
    place = list(mistake["loc"])
    table: type[Table] = Study
    key = place[0] if place else ""
    kind, specs = key.removesuffix("s"), _KINDS.get(key, {})
    if len(place) > 2 and specs:
        table = specs[place.pop(2)]  # pydantic puts the table's name into the path
    elif len(place) > 1 and key in ("augment", "slurm"):
        table = AugmentSpec if key == "augment" else SlurmSpec
    elif len(place) > 2 and key in ("datasets", "models"):
        table = DatasetSpec if key == "datasets" else ModelSpec

    match mistake["type"]:
        case "extra_forbidden" if any(place[-1] in spec.model_fields for spec in specs.values()):
            text = f"this {kind} takes no {place.pop()!r}, only {', '.join(table.model_fields)}"
        case "extra_forbidden":
            text = unknown("key", place.pop(), table.model_fields)
        case "missing":
            text = f"the key {place.pop()!r} is missing"
        case "union_tag_invalid":
            text = unknown(kind, mistake["ctx"]["tag"], specs)
        case "model_type" if key == "augment":
            text = f"expected true, false or a table, got {mistake['input']!r}"
        case "model_type" if key == "slurm":
            text = f"expected a table, got {mistake['input']!r}; --slurm submits the jobs"
        case "union_tag_not_found" | "model_attributes_type" | "model_type":
            text = f'expected a table with a name, {{ name = "..." }}, got {mistake["input"]!r}'
        case "too_short":
            text = "the list is empty"
        case "too_long":
            text = "the list has {actual_length} entries; the limit is {max_length}".format_map(
                mistake["ctx"]
            )
        case "value_error":
            place = place[:-1] if key == "models" and place[-1] == "name" else place
            text = str(mistake["ctx"]["error"])
        case _:
            text = f"{mistake['msg'].removeprefix('Input ')}, got {mistake['input']!r}"
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return f"{path[1:]}: {text}" if path else text
