"""Loading images, and refusing those that would give wrong results."""

import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kanext import data

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([0, 0, 1, 1, 2, 2])
GOOD = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:2], "y_test": LABELS[1:3]}


def load(folder, **changes):
    arrays = {key: value for key, value in (GOOD | changes).items() if value is not None}
    np.savez(folder / "set.npz", **arrays)
    return data.load_npz([folder / "set.npz"])


def test_digits_have_a_stratified_split():
    digits = data.digits()
    train, test = digits.train.labels.bincount(), digits.test.labels.bincount()
    assert (digits.input_shape, digits.num_classes) == ((1, 8, 8), 10)
    assert (train + test).sum() == 1797
    assert torch.equal(test, (train + test + 4) // 5)
    x, _ = digits.train.batch(torch.arange(100), CPU)
    assert (x.min(), x.max()) == (0, 1)


def test_images_stay_bytes_and_batches_are_channels_first_pixels(tmp_path):
    dataset = load(tmp_path)
    assert dataset.train.images.dtype == torch.uint8
    x, y = dataset.train.batch(torch.tensor([4, 1]), CPU)
    assert x.shape == (2, 3, 5, 7)
    assert x[0, 2, 3, 6].item() == pytest.approx(IMAGES[4, 3, 6, 2] / 255)
    assert y.tolist() == [2, 0]


@pytest.mark.parametrize("grey", [IMAGES[..., 0] / 255, IMAGES[..., :1].astype(">i4")])
def test_grey_float_and_wide_integer_images(tmp_path, grey):
    x, _ = load(tmp_path, x_train=grey, x_test=grey[:2]).train.batch(torch.arange(6), CPU)
    torch.testing.assert_close(x, torch.from_numpy(IMAGES[:, None, :, :, 0]) / 255)


def test_parts_join_in_name_order(tmp_path):
    folder = tmp_path / "odd [name]"
    folder.mkdir()
    np.savez(folder / "a-2.npz", x_train=IMAGES[4:], y_train=LABELS[4:])
    np.savez(folder / "a-1.npz", x_train=IMAGES[:4], y_train=LABELS[:4])
    np.savez(folder / "a-[t].npz", x_test=IMAGES, y_test=LABELS)
    dataset = data.load_npz(data.find_files("a-*.npz", folder))
    assert torch.equal(dataset.train.images, dataset.test.images)
    assert torch.equal(dataset.train.labels, dataset.test.labels)
    assert data.find_files("a-[t].npz", folder) == [folder / "a-[t].npz"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_test": None, "y_test": None}, "x_test and y_test are in none"),
        (dict.fromkeys(GOOD) | {"images": IMAGES}, r"holds \['images'\]"),
        ({"x_train": IMAGES.astype("f4")}, r"x_train is float32 and spans \[0.0, 255.0\]"),
        ({"x_train": IMAGES / 127.5 - 1}, r"spans \[-1.0, 1.0\]"),
        ({"x_train": IMAGES * np.nan}, "nan"),
        ({"x_train": IMAGES.astype("u2") * 257}, "65535"),
        ({"x_test": IMAGES[:2] % 2}, "x_test's brightest pixel is 1, but white is 255"),
        ({"x_train": IMAGES % 17}, "x_train's brightest pixel is 16"),
        ({"x_train": IMAGES / 255, "x_test": IMAGES[:2] / 255**2}, "0.00383, but white is 1"),
        ({"y_train": LABELS + 1, "y_test": LABELS[:2]}, "2 of 2 test images have labels that"),
        ({"x_train": IMAGES > 9}, "dtype bool"),
        ({"x_train": IMAGES.transpose(0, 3, 1, 2)}, "channels last"),
        ({"x_test": IMAGES[:0], "y_test": LABELS[:0]}, "at least one image"),
        ({"x_test": IMAGES[:2, :4]}, "x_test holds 4x7x3 uint8 images, but .* 5x7x3"),
        ({"x_test": IMAGES[:2] / 255}, "x_test holds 5x7x3 float32"),
        ({"y_train": LABELS[:5]}, r"y_train has shape \(5,\); expected \(6,\)"),
        ({"y_train": LABELS / 2}, "holds 0.5; expected whole"),
        ({"y_train": LABELS * np.nan}, "holds nan"),
        ({"y_train": LABELS - 1}, "label -1"),
        ({"y_train": LABELS * 0}, "at least 2 classes"),
        ({"y_train": LABELS * 100_000}, "3 classes but the label 200000"),
        ({"y_test": np.array([0, 3])}, "y_test holds the label 3, but y_train ends at 2"),
        ({"y_train": LABELS.astype(object)}, "plain arrays: Object arrays cannot be loaded"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    with pytest.raises(data.DataError, match=message):
        load(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": IMAGES // 3, "x_test": IMAGES[:2] // 3}, r"brightest pixel is 8[35]"),
        ({"x_test": IMAGES[:2] // 2 + 128}, r"x_train spans \[0, 255\] but x_test \[128, 252\]"),
        ({"y_train": LABELS * 2, "x_test": IMAGES[:3], "y_test": [0, 1, 2]}, "1 of 3 test images"),
        ({"y_test": [0, 0]}, "only 1 of y_train's 3 classes"),
    ],
)
def test_doubtful_arrays_warn(tmp_path, changes, message):
    with pytest.warns(UserWarning, match=message):
        load(tmp_path, **changes)


@pytest.mark.filterwarnings("error")
def test_labels_as_a_column_of_floats_and_the_summary(tmp_path):
    dataset = load(tmp_path, y_train=LABELS[:, None].astype("f4"))
    assert torch.equal(dataset.train.labels, torch.from_numpy(LABELS))
    assert dataset.summary().startswith(
        "5x7x3 uint8; train 6 in 3 classes, pixels 0 to 255; test 2"
    )


def test_a_copy_of_a_file_is_refused(tmp_path):
    load(tmp_path)
    np.savez_compressed(tmp_path / "set (1).npz", **GOOD)
    with pytest.raises(data.DataError, match=r"set \(1\).npz and .*set.npz hold the same x_train"):
        data.load_npz(data.find_files("set*.npz", tmp_path))


def test_oversized_arrays_are_refused_before_allocation(tmp_path, monkeypatch):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 1000, 1000)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(data.DataError, match=r"x_train\.npy declares uint8 .* but has 128 bytes"):
        data.load_npz([tmp_path / "huge.npz"])
    monkeypatch.setattr(data.arrays, "MAX_BYTES", 1000)
    with pytest.raises(data.DataError, match="the limit is"):
        load(tmp_path)


def test_a_broken_file_is_named(tmp_path):
    load(tmp_path)
    file = tmp_path / "set.npz"
    whole = file.read_bytes()
    for content in (b"", b"text", whole[:-40], whole[:300] + bytes(9) + whole[309:]):
        file.write_bytes(content)
        with pytest.raises(data.DataError, match=r"set\.npz is not a readable"):
            data.load_npz([file])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(count=st.integers(40, 1200), seed=st.integers(0, 2**32 - 1))
def test_samples_are_seeded_distinct_and_spread(count, seed):
    split = data.Split(torch.zeros(1000, 1, 1, 1), torch.arange(1000) // 500)
    rows = split.sample(count, seed)
    assert len(rows.unique()) == len(rows) == min(count, 1000)
    assert torch.equal(rows, split.sample(count, seed))
    assert split.labels[rows].unique().tolist() == [0, 1]
    assert not torch.equal(split.sample(40, seed), split.sample(40, seed ^ 1))


@pytest.mark.filterwarnings("error")
def test_gtsrb(shared):
    dataset = data.load_npz(data.find_files("gtsrb-32-*.npz", shared / "data"))
    assert (len(dataset.train), len(dataset.test)) == (39_209, 12_630)
    assert (dataset.input_shape, dataset.num_classes) == ((3, 32, 32), 43)
