"""Where the three traffic-sign sets come from."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from kanext.data.paths import cache_folder
from kanext.data.sets import DataError

_RETRY_COUNT = 3


class Source(NamedTuple):
    """`archives` holds the checksum of each file under the address `base`."""

    page: str
    train: int
    test: int
    base: str
    archives: dict[str, str]

    def advice(self, folder: Path) -> str:
        by_hand = f"it from {self.page} and unpack it in {folder}."
        return f"Pass --download, or get {by_hand}" if self.archives else f"Get {by_hand}"


SOURCES = {
    "gtsrb": Source(
        "https://benchmark.ini.rub.de/",
        39_209,
        12_630,
        "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/",
        {
            "GTSRB_Final_Training_Images.zip": "md5:f33fd80ac59bff73c82d25ab499e03a3",
            "GTSRB_Final_Test_Images.zip": "md5:c7e4e6327067d32654124b0fe9e82185",
            "GTSRB_Final_Test_GT.zip": "md5:fe31e9c9270bbcd7b84b7f21a9d9d9e5",
        },
    ),
    "btsd": Source(
        "https://btsd.ethz.ch/shareddata/",
        4_575,
        2_520,
        "https://btsd.ethz.ch/shareddata/BelgiumTSC/",
        {
            "BelgiumTSC_Training.zip": (
                "sha256:e5f6a33c18716917d69989488b9f6af573821a7126ca1390af7e75403af1ee61"
            ),
            "BelgiumTSC_Testing.zip": (
                "sha256:1811447452f02ede83c0237f2852fa8bd278f39e40ddcb1ba01c2ed212e735fa"
            ),
        },
    ),
    "ctsd": Source(
        "http://www.nlpr.ia.ac.cn/pal/trafficdata/recognition.html", 4_170, 1_994, "", {}
    ),
}


def download(name: str, folder: Path) -> None:
    """Fetch and check the archives of a set in `SOURCES`, and unpack them as the new `folder`."""
    import pooch

    if name not in SOURCES:
        raise DataError(f"unknown data set {name!r}; choose from {', '.join(SOURCES)}")
    source = SOURCES[name]
    if not source.archives:
        raise DataError(f"{name} has no dependable address. {source.advice(folder)}")
    if folder.exists() and any(folder.iterdir()):
        raise DataError(f"{folder} is not empty, so {name} is not unpacked there")
    folder.parent.mkdir(parents=True, exist_ok=True)
    downloader = pooch.Pooch(
        cache_folder() / "downloads", source.base, source.archives, retry_if_failed=_RETRY_COUNT
    )
    # Unpacked beside its place, so that half a data set never passes for a whole one.
    with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=folder.parent) as scratch:
        for file in source.archives:
            try:
                archive = downloader.fetch(file, progressbar=True)
            except (OSError, ValueError) as error:
                raise DataError(
                    f"{source.base}{file} was not downloaded: {error}\n"
                    f"The data is also at {source.page}"
                ) from error
            shutil.unpack_archive(archive, Path(scratch, name), "zip")
        Path(scratch, name).replace(folder)
