"""A tiny study in the working directory, for the tests of sweeps and reports."""

import csv
from pathlib import Path

import numpy as np

from kanext.cli import main
from kanext.study import loading, plan

KEYS = {
    "models": '[{ name = "kan", widths = [3], label = "kan" }, { name = "mlp", widths = [4] }]',
    "datasets": '[{ name = "shades", path = "shades.npz" }]',
    "epochs": "3",
    "lr": "0.02",
    "batch_size": "16",
    "device": '"cpu"',
    "attacks": '[{ name = "fgsm", eps = 0.1 }, { name = "pgd", eps = 0.2, samples = 9 }]',
}


def write_data(first_pixel=0):
    """Dark and bright images, from arithmetic that no library's version changes."""
    y = np.arange(60) % 2
    x = (np.arange(60 * 16) ** 2 % 191).reshape(60, 4, 4) + 60 * y[:, None, None]
    x[0, 0, 0] = first_pixel
    np.savez("shades.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])


def write_study(**keys):
    text = "".join(f"{key} = {value}\n" for key, value in (KEYS | keys).items())
    Path("study.toml").write_text(text, encoding="utf-8")


def run(*options, out="out", **keys):
    write_study(**keys)
    return main(["run", "study.toml", "--out", out, *options])


def read_csv(path="out/results.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    """Every file of results and weights, with its content."""
    files = [Path(folder, "results.csv"), *Path(folder, "cells").rglob("*.safetensors")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def list_keys(study_path):
    """Return a study's cell keys by title, and its score keys by training."""
    study, study_directory = loading.load(str(study_path))
    cells = plan.prepare(study, plan.Places(study_directory, Path.cwd())).record.cells
    return {
        "cells": {cell.title: cell.key for cell in cells},
        "scores": {
            cell.training: [f"{trial.key} {trial.settings}".strip() for trial in cell.trials]
            for cell in cells
        },
    }
