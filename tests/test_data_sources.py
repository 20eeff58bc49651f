"""Image folders and the traffic-sign downloads, as people really have them."""

import hashlib
import os
import runpy
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from studies import read_csv, run

from kanext import data
from kanext.data import groups, images

pytestmark = pytest.mark.filterwarnings("ignore:.* training and .* test images")


def picture(file, seed, size=(9, 7)):
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    pixels[:3, :3], pixels[-3:, -3:] = 0, 255
    Image.fromarray(pixels).save(file)


def folders(root, *classes, count=5):
    for number, name in enumerate(classes):
        for n in range(count):
            picture(root / name / f"{n}.png", 100 * number + n, (8 + n, 12))


def test_a_folder_for_each_class_with_what_else_lies_there(tmp_path):
    folders(tmp_path / "unzipped", "10", "9", "train")
    root = tmp_path / "unzipped"
    picture(root / "9/more/IMG.JPG", 7)
    for stray in ("9/Thumbs.db", "9/._0.png", ".git/x.png", "__MACOSX/9/0.png", "notes.txt"):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_text("no image")
    with pytest.warns(UserWarning, match="2 files or folders are no class's images"):
        dataset = data.load_folder(tmp_path, 6)
    assert (dataset.classes, dataset.input_shape) == (("9", "10", "train"), (3, 6, 6))
    assert dataset.train.labels.bincount().tolist() == [5, 4, 4]
    assert dataset.test.labels.tolist() == [0, 1, 2]


def test_the_folders_own_splits_are_kept(tmp_path):
    folders(tmp_path / "Training_set", "cat", "dog", "eel")
    folders(tmp_path / "val", "dog", "eel", count=1)
    assert data.load_folder(tmp_path).test.labels.tolist() == [1, 2]
    folders(tmp_path / "test", "cat", "eel", count=1)
    dataset = data.load_folder(tmp_path)
    assert (dataset.validation.labels.tolist(), dataset.test.labels.tolist()) == ([1, 2], [0, 2])
    folders(tmp_path / "test", "Dog")
    with pytest.raises(data.DataError, match="the class 'Dog' has test but no train images"):
        data.load_folder(tmp_path)


def test_every_way_to_save_an_image_gives_the_same_pixels(tmp_path):
    grey = np.arange(16, dtype=np.uint8).reshape(4, 4) * 17
    plain = Image.fromarray(grey)
    hidden = np.dstack([np.where(grey == 255, 0, grey)] * 3 + [255 * (grey < 255)]).astype("u1")
    turned = Image.Exif()
    turned[0x0112] = 6
    plain.save(tmp_path / "grey.BMP")
    plain.convert("RGB").save(tmp_path / "rgb.ppm")
    plain.convert("P").save(tmp_path / "palette.gif")
    plain.convert("CMYK").save(tmp_path / "cmyk.tif")
    plain.rotate(90).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(hidden).save(tmp_path / "alpha.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    split = images.read([images.Sample(e.path, 0) for e in images.image_files(tmp_path)], 4)
    assert torch.equal(split.images, torch.from_numpy(grey).expand(7, 3, 4, 4))


def test_grey_images_have_one_channel(tmp_path):
    folders(tmp_path, "a", "b")
    for file in tmp_path.rglob("*.png"):
        Image.open(file).convert("L").save(file)
    assert data.load_folder(tmp_path).input_shape == (1, 32, 32)


@pytest.mark.parametrize("content", [b"", b"%!PS-Adobe-3.0 EPSF-3.0\n", slice(0, 90)])
def test_a_broken_image_is_named(tmp_path, content):
    folders(tmp_path, "a", "b")
    file = tmp_path / "b/3.png"
    file.write_bytes(file.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(data.DataError, match=r"b/3\.png is not a readable image"):
        data.load_folder(tmp_path)


def test_folders_that_cannot_be_used(tmp_path):
    picture(tmp_path / "flat/0.png", 0)
    with pytest.raises(data.DataError, match="expected one for each class"):
        data.load_folder(tmp_path / "flat")
    folders(tmp_path / "unlabelled", "train", "test")
    with pytest.raises(data.DataError, match="train has no subfolder with images"):
        data.load_folder(tmp_path / "unlabelled")
    folders(tmp_path / "few", "a", "b", count=1)
    with pytest.raises(data.DataError, match="too few to hold out 20%"):
        data.load_folder(tmp_path / "few")
    with pytest.raises(data.DataError, match="limit of 16 GiB"):
        data.load_folder(tmp_path / "few", 60_000)


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch, cache):
    folders(tmp_path, "a", "b")
    first = data.load_folder(tmp_path).fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(images, "_decode")
        assert data.load_folder(tmp_path).fingerprint() == first
    (entry,) = cache.rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:-5])
    assert data.load_folder(tmp_path).fingerprint() == first
    before = (tmp_path / "a/0.png").stat()
    picture(tmp_path / "a/0.png", 999, (8, 12))
    os.utime(tmp_path / "a/0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert data.load_folder(tmp_path).fingerprint() != first


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 40)), min_size=20, max_size=80),
    st.floats(0.15, 0.5),
)
def test_no_track_or_copy_crosses_a_held_out_split(samples, share):
    loners = [(value, value) for value in range(210, 250)]
    values, tracks = torch.tensor(samples + loners).T
    split = data.Split(values[:, None].to(torch.uint8), tracks % 3, tracks)
    rest, held = groups.hold_out(split, share)
    assert len(rest) + len(held) == len(split)
    assert not torch.isin(held.images, rest.images).any()
    assert not torch.isin(held.tracks, rest.tracks).any()
    assert rest.labels.unique().tolist() == [0, 1, 2]


def official(root, name):
    """A small set laid out as its maker's archives are; returns a folder for each archive."""
    parts = [root / archive for archive in data.SOURCES[name].archives]
    train = "GTSRB/Final_Training/Images" if name == "gtsrb" else "Training"
    for label in range(2):
        for n in range(4):
            picture(parts[0] / train / f"{label:05}/{n // 2:05}_{n % 2:05}.ppm", 10 * label + n)
        (parts[0] / train / f"{label:05}/GT-{label:05}.csv").write_text("Filename;ClassId\n")
        test = (
            f"Testing/{label:05}/00007_00000"
            if name == "btsd"
            else f"GTSRB/Final_Test/Images/{label}"
        )
        picture(parts[1] / f"{test}.ppm", 50 + label)
    if name == "gtsrb":
        parts[2].mkdir()
        (parts[2] / "GT-final_test.csv").write_bytes(b"Filename;ClassId\r\n0.ppm;1\r\n1.ppm;0\r\n")
    return parts


def test_archives_that_were_unpacked_apart_or_not_at_all(tmp_path):
    parts = official(tmp_path / "all", "gtsrb")
    dataset = data.load_folder(tmp_path / "all")
    assert dataset.train.tracks.tolist() == [0, 0, 1, 1, 100_000, 100_000, 100_001, 100_001]
    assert dataset.test.labels.tolist() == [1, 0]
    (parts[1] / "GTSRB/Final_Test/Images/1.ppm").unlink()
    with pytest.raises(data.DataError, match=r"1\.ppm cannot be read"):
        data.load_folder(tmp_path / "all")
    shutil.rmtree(parts[2])
    with pytest.raises(data.DataError, match=r"unpack GTSRB_Final_Test_GT\.zip there too"):
        data.load_folder(tmp_path / "all")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Points the downloads at a loopback server, and gives its folder."""
    root = tmp_path / "server"
    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        for name in ("gtsrb", "btsd"):
            sums = {}
            for part in official(tmp_path / "parts", name):
                archive = Path(shutil.make_archive(root / part.stem, "zip", part))
                kind = data.SOURCES[name].archives[part.name].partition(":")[0]
                sums[part.name] = f"{kind}:{hashlib.new(kind, archive.read_bytes()).hexdigest()}"
            base = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setitem(
                data.SOURCES, name, data.SOURCES[name]._replace(base=base, archives=sums)
            )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield root
        server.shutdown()


def test_downloads_happen_on_request_and_once(served, capsys):
    keys = {"datasets": '["gtsrb", "btsd"]', "attacks": "[]", "epochs": "1"}
    assert run(**keys) == 1
    message = capsys.readouterr().err
    assert message.count("Pass --download") == 2
    assert "GET" not in message
    assert run("--download", **keys) == 0
    assert "holds 8 training and 2 test images, but gtsrb has 39,209" in capsys.readouterr().err
    assert [row["dataset"] for row in read_csv()] == ["gtsrb", "gtsrb", "btsd", "btsd"]
    shutil.rmtree(served)
    assert run("--download", **keys) == 0
    assert run("--download", datasets='["ctsd"]') == 1
    assert data.SOURCES["ctsd"].page in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [(b"other", "does not match"), (None, "404")])
def test_a_bad_download_leaves_nothing(served, content, message):
    archive = served / "BelgiumTSC_Testing.zip"
    archive.write_bytes(content) if content else archive.unlink()
    with pytest.raises(data.DataError, match=message):
        data.download("btsd", Path("data/btsd"))
    assert not list(Path("data").iterdir())
    with pytest.raises(data.DataError, match="is not empty"):
        data.download("btsd", served)


def test_download_retries_after_server_error_and_truncation(served, monkeypatch):
    def send_truncated(handler):
        handler.send_response(200)
        handler.send_header("Content-Length", "1000")
        handler.end_headers()
        handler.wfile.write(b"PK")

    send_file = SimpleHTTPRequestHandler.do_GET
    responses = [lambda handler: handler.send_error(503), send_truncated, send_file, send_file]
    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", lambda self: responses.pop(0)(self))
    data.download("btsd", Path("btsd"))
    assert (responses, len(data.load_folder(Path("btsd")).train)) == ([], 8)


@pytest.fixture(scope="module")
def whole(shared):
    patterns = {name: f"{name}-32*.npz" for name in data.SOURCES}
    return {k: data.load_npz(data.find_files(p, shared / "data")) for k, p in patterns.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layout",
    [
        "gtsrb-official",
        "gtsrb-official/GTSRB",
        "gtsrb-kaggle",
        "btsd-official",
        "ctsd-official",
        "ctsd-kaggle-folders",
        "ctsd-kaggle-flat",
    ],
)
def test_each_layout_gives_rows_of_the_whole_set(shared, whole, layout):
    folder, name = shared / "data/layouts" / layout, layout.partition("-")[0]
    dataset = data.load_folder(folder)
    assert dataset.fingerprint() == data.load_folder(folder, name=name).fingerprint()
    files = [f for f in folder.rglob("*.p[np][gm]") if f.parent.name != "Meta"]
    assert len(dataset.train) + len(dataset.test) == len(files)
    for part, full in ((dataset.train, whole[name].train), (dataset.test, whole[name].test)):
        ours, theirs = groups.copies(part, full)
        matches = (ours[:, None] == theirs) & (part.labels[:, None] == full.labels)
        if full.tracks is not None:
            matches &= part.tracks[:, None] == full.tracks
        assert matches.any(1).all()


def test_the_known_duplicates_are_counted(whole):
    counts = {name: groups.overlap(dataset) for name, dataset in whole.items()}
    assert counts["ctsd"]["train"]["distinct"] == 1672
    assert counts["ctsd"]["test"] == {"samples": 1994, "distinct": 873, "copies": 224}
    assert counts["btsd"]["test"]["tracks"] == 18
    assert counts["gtsrb"]["test"]["copies"] == 8
    held = groups.overlap(data.with_validation(whole["btsd"], 0.1))["validation"]
    assert (held["copies"], held["tracks"]) == (0, 0)
    assert held["samples"] == pytest.approx(457, rel=0.1)


def test_the_clamp_example_gives_the_papers_numbers(shared, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(shared / "data")])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/paper_clamp.py"))
    out = capsys.readouterr().out
    docs = [float(line.split()[-1]) for line in out.splitlines() if "the clamp" in line]
    # To the paper's last digit, which its own models' gradients have a say in.
    assert docs == pytest.approx([14.82, 14.82, 13.49, 13.49], abs=0.01)
    assert "x spans [-1.0, 1.0], outside the bounds [0.0, 1.0]" in out
