"""Which directories are splits and classes, odd image files, and leaked test images."""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from studies import run, write_data

from kanext import data
from kanext.cli import main
from kanext.data import images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(image_counts):
    generator = np.random.default_rng(0)
    for name, count in image_counts.items():
        Path("images", name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = generator.integers(0, 256, (8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path("images", name, f"{index}.png"))


def write_splits(image_counts):
    write_images({f"{name}/{c}": count for name, count in image_counts.items() for c in "ab"})


def load_images():
    return data.load_folder(Path("images"), 8)


def decode(path):
    return images.read([images.Sample(str(path), 0)], 8).images[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    "image_counts",
    [
        {"train": 5, "train_old": 3, "test": 2},
        {"Train": 5, "train (copy)": 3, "old-train": 1, "test": 2, "test2": 1},
        {"trainset": 5, "TestSet": 2},
        {"seg_train": 5, "seg_test": 2, "seg_pred": 1},
        {"seg_train/seg_train": 5, "seg_test/seg_test": 2, "seg_pred/seg_pred": 1},
        {"PetsTrain": 5, "PetsTest": 2},
    ],
)
def test_exact_split_name_takes_precedence(image_counts):
    write_splits(image_counts)
    dataset = load_images()
    assert (len(dataset.train), len(dataset.test), dataset.classes) == (10, 4, ("a", "b"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train_v1", "train_v2", "test"], "for the train split: train_v1, train_v2"),
        (["train", "val", "validation"], "for the validation split: val, validation"),
        (["train", "holdout"], "holdout holds images beside 'train'"),
        (["learn", "test"], "test looks like a split"),
        (["fold1", "fold2"], "fold1 looks like a split"),
        ([".", "pets"], "pets has a subdirectory for each of the other classes"),
    ],
)
def test_ambiguous_splits_are_refused(names, message):
    write_splits(dict.fromkeys(names, 5))
    with pytest.raises(data.DataError, match=message):
        load_images()


def test_classes_named_like_splits():
    write_images(dict.fromkeys(["train", "train station", "test tube"], 5))
    assert load_images().classes == ("test tube", "train", "train station")


def test_splits_without_class_directories_are_not_classes():
    write_images({"train": 5, "test": 5, "annotations": 0})
    with pytest.raises(data.DataError, match="train has no subfolder with images"):
        load_images()


def test_both_unicode_forms_of_class_name_are_merged():
    write_images({"caf\u00e9": 5, "cafe\u0301": 5, "b": 5, "b/@eaDir": 3})
    dataset = load_images()
    assert len(dataset.train) + len(dataset.test) == len(list(Path("images").glob("*/*.png")))


def test_names_that_are_not_utf8_reach_results_and_report(capsys):
    name = os.fsdecode(b"caf\xe9")
    write_images({name: 5, "b": 5})
    Path("images", name, "notes.txt").touch()
    Path(name).mkdir()
    shutil.move("images", name)
    keys = {"datasets": '[{ name = "d", path = "images", size = 4 }]', "epochs": "1"}
    assert run("--data", name, out=f"{name}/out", **keys) == 1
    message = capsys.readouterr().err
    assert "whose path is not UTF-8" in message and "epoch" not in message
    assert run("--data", name, **keys) == main(["report", "out"]) == 0
    record = json.loads(Path("out/run.json").read_text("utf-8"))
    assert record["datasets"]["d"]["classes"] == ["b", r"caf\xe9"]
    assert Path(record["datasets"]["d"]["files"][0]).is_dir()


def test_unsupported_format_and_symlink_loop_are_named():
    write_images({"a": 5, "b": 5})
    Path("images/b/IMG_1.HEIC").touch()
    with pytest.raises(data.DataError, match=r"IMG_1\.HEIC has an unsupported image format"):
        load_images()
    Path("images/a/loop").symlink_to("..")
    with pytest.raises(data.DataError, match="loop is a symbolic link"):
        load_images()


@pytest.mark.parametrize("ending", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_matches_pillow(ending, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(f"image.{ending}", exif=exif)
    with Image.open(f"image.{ending}") as image:
        assert np.array_equal(decode(f"image.{ending}"), ImageOps.exif_transpose(image))


ORIENTATION_6 = struct.pack("<HHII", 0x112, 3, 1, 6)
ASCII_RESOLUTION = struct.pack("<HHI", 0x11A, 2, 3) + b"72\0\0"


@pytest.mark.parametrize(
    ("ending", "exif", "quarter_turns"),
    [
        ("jpg", b"Exif\0\0II*\0\x08\0\0\0\2\0" + ORIENTATION_6 + ASCII_RESOLUTION + bytes(4), -1),
        ("webp", b"II*\0\x08", 0),
        ("jpg", b"Exif\0\0garbage!", 0),
        ("png", b"garbage!", 0),
    ],
)
def test_malformed_exif_keeps_pixels_and_readable_orientation(ending, exif, quarter_turns):
    Image.fromarray(PIXELS).save(f"plain.{ending}")
    Image.fromarray(PIXELS).save(f"malformed.{ending}", exif=exif, dpi=(72, 72))
    expected = np.rot90(decode(f"plain.{ending}"), quarter_turns)
    assert np.array_equal(decode(f"malformed.{ending}"), expected)


def test_cache_is_private_and_corrupt_payload_is_decoded_again(cache):
    write_images({"a": 5, "b": 5})
    expected = load_images().fingerprint()
    (entry,) = (cache / "images").iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    content = entry.read_bytes()
    entry.write_bytes(content[:500] + bytes(100) + content[600:])
    assert load_images().fingerprint() == expected


def test_study_removes_copies_of_test_images_from_training_split(capsys):
    write_data()
    arrays = dict(np.load("shades.npz"))
    keys = {"models": '["mlp"]', "attacks": "[]", "epochs": "1"}
    assert run(**keys) == 0
    leaked = {f"{k}_train": np.r_[arrays[f"{k}_test"][:5], arrays[f"{k}_train"]] for k in "xy"}
    np.savez("shades.npz", **arrays | leaked)
    capsys.readouterr()
    assert run(**keys) == 0
    message = capsys.readouterr().err
    assert "5 of 20 test images are also training images; removed 5" in message
    assert "1 of 1 cells are done already" in message  # so the data equals the clean file's
    np.savez("shades.npz", **arrays | {f"{k}_test": arrays[f"{k}_train"] for k in "xy"})
    assert run(**keys) == 1
    assert "40 of 40 test images are also training images" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "copy_count"), [("own", 1), ("ctsd", 30)])
def test_rare_copies_and_published_splits_are_kept(capsys, name, copy_count):
    x, y = torch.randint(256, (200, 4, 4)).numpy(), np.arange(200) % 2
    test = slice(100 - copy_count, 200 - copy_count)
    np.savez("set.npz", x_train=x[:100], y_train=y[:100], x_test=x[test], y_test=y[test])
    assert run("--dry-run", datasets=f'[{{ name = "{name}", path = "set.npz" }}]') == 0
    message = capsys.readouterr().err
    assert "train 100 in 2 classes" in message
    assert f"{copy_count} of 100 test samples are also training samples" in message


def test_tracks_in_both_splits_are_reported(capsys):
    write_data()
    tracks = {"track_train": np.arange(40), "track_test": np.arange(37, 57)}
    np.savez("shades.npz", **dict(np.load("shades.npz")), **tracks)
    assert run("--dry-run") == 0
    assert "3 of 20 test samples share a track" in capsys.readouterr().err
