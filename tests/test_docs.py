"""The docs' Python snippets run, their links lead somewhere, and they name all that is public."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
from classifiers import digits_mlp, some_digits

import kanext
from kanext import cli

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "bench/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def name(page):
    return str(page.relative_to(ROOT))


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=name)
def test_snippets(page, tmp_path, monkeypatch):
    """Pages may take a classifier, a batch of images and a demo's folder as given."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(snippets(page))
    if "import inkan" in code:
        pytest.importorskip("inkan")
    if "runs/demo" in code:
        assert not cli.main(["run", "demo", "--out", "runs/demo"])
    x, y = some_digits(8)
    x = x.mul(255).round().div(255)
    given = {"kanext": kanext, "np": np, "model": copy.deepcopy(digits_mlp()), "x": x, "y": y}
    exec(code, given | {"x_train": x, "y_train": y, "x_test": x, "y_test": y})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


@pytest.mark.parametrize("module", ["", "attacks", "certify", "defences", "functional", "models"])
def test_every_public_name_is_listed(module):
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    assert set((getattr(kanext, module) if module else kanext).__all__) <= listed
