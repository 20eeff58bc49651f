"""Labelled data: built in, or from .npz files, image folders, downloads and CSV tables."""

from kanext.data.arrays import load_npz
from kanext.data.folders import load_folder
from kanext.data.groups import with_validation
from kanext.data.paths import expand_home, find_files
from kanext.data.sets import BUILT_IN, DataError, Dataset, Split, digits
from kanext.data.sources import SOURCES, download
from kanext.data.tabular.dataset import load_table

__all__ = [
    "BUILT_IN",
    "SOURCES",
    "DataError",
    "Dataset",
    "Split",
    "digits",
    "download",
    "expand_home",
    "find_files",
    "load_folder",
    "load_npz",
    "load_table",
    "with_validation",
]
