"""`kanext report`: a study's folder as one page and as tables. It loads no model and no data."""

from pathlib import Path

import jinja2

import kanext
from kanext import atomic
from kanext.data import expand_home
from kanext.study.report import curves, formats, pictures, tables
from kanext.study.report.findings import Findings
from kanext.study.store import set_aside

PAGE = "report.html"


def write(folder: Path, show: str | None = None) -> Path:
    """Write the page and tables/*, and return the page's path. `show` picks the t-SNE's attack."""
    folder = expand_home(folder)
    found = Findings(folder)
    atomic.check_writable(folder)
    found.check_label(show)
    made = {
        "data": tables.data(found),
        "models": tables.models(found),
        "overview": tables.overview(found),
        "results": tables.results(found),
        "comparisons": tables.comparisons(found),
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        version=kanext.__version__,
        found=found,
        tables=made,
        budgets=curves.against_budget(found),
        radii=curves.certified(found),
        losses=curves.losses(found),
        examples=pictures.examples(found),
        maps=pictures.feature_maps(found, show),
    )
    texts = {folder / PAGE: page} | {
        folder / "tables" / f"{name}.{ending}": render(table)
        for name, table in made.items()
        for ending, render in formats.FORMATS.items()
    }
    files = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
    # The user may have edited them.
    changed = [path for path, new in files.items() if path.exists() and path.read_bytes() != new]
    set_aside(folder, changed, copy=True)
    (folder / "tables").mkdir(exist_ok=True)
    for path, content in files.items():
        atomic.write(path, content)
    return folder / PAGE
