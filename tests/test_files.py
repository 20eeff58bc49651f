"""Atomic writes keep a file's permissions, and tensor files detect corruption."""

import os
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kanext
from kanext import atomic, tensor_files

TENSORS = {
    "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
    "empty": torch.zeros(0, 3),
    "column": torch.ones(3, 4)[:1, 0],
    "mask": torch.tensor([True, False]),
    "matrix é": torch.arange(6).view(2, 3),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_save_keeps_mode_of_existing_file(mode):
    kanext.save(torch.nn.Linear(2, 2), "model")
    assert get_mode("model") == 0o644
    os.chmod("model", mode)
    os.utime("model", (0, 0))
    kanext.save(torch.nn.Linear(2, 3), "model")
    assert (get_mode("model"), kanext.load("model").out_features) == (mode, 3)
    assert os.path.getmtime("model") > 0


def test_replacement_of_private_file_is_private_during_write():
    Path("file").touch(0o600)
    with atomic.replacing(Path("file")) as temporary_path:
        temporary_path.write_bytes(b"private")
        assert get_mode(temporary_path) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_owner_and_group_are_kept_or_group_access_is_removed(monkeypatch):
    Path("file").touch(0o640)
    os.chown("file", 1234, 5678)
    atomic.write(Path("file"), b"new")
    assert (os.stat("file").st_uid, os.stat("file").st_gid, get_mode("file")) == (1234, 5678, 0o640)
    monkeypatch.delattr(os, "chown")
    atomic.write(Path("file"), b"newer")
    assert get_mode("file") == 0o600


def test_write_protected_file_is_not_replaced(monkeypatch):
    atomic.write(Path("file"), b"old")
    os.chmod("file", 0o444)
    if os.geteuid() == 0:  # root may write to any file
        monkeypatch.setattr(os, "access", lambda path, mode: bool(get_mode(path) & stat.S_IWUSR))
    with pytest.raises(PermissionError, match="'file'"):
        atomic.write(Path("file"), b"new")
    assert Path("file").read_bytes() == b"old"


def test_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        atomic.write(Path("pipe"), b"content")
        assert reader.read() == b"content"


def test_longest_file_name_and_missing_directory():
    atomic.write(Path("n" * 255), b"")
    assert os.listdir() == ["n" * 255]
    with pytest.raises(FileNotFoundError, match="'missing/file'"):
        atomic.write(Path("missing/file"), b"")


def test_check_writable_creates_nothing():
    atomic.check_writable(Path("new/output"))
    assert not os.listdir()
    Path("file").touch()
    with pytest.raises(NotADirectoryError, match=r"cannot write .* 'file/output'"):
        atomic.check_writable(Path("file/output"))


def test_equal_contents_give_equal_bytes_that_safetensors_reads():
    contents = set()
    for _ in range(20):
        tensor_files.write(Path("file"), tensor_files.copies(TENSORS), "key", "text é")
        contents.add(Path("file").read_bytes())
    (content,) = contents
    torch.testing.assert_close(safetensors.torch.load(content), TENSORS)
    assert tensor_files.read(Path("file"), "key")[1] == "text é"
    assert tensor_files.read(Path("file"), "absent")[1] is None


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_bit_flip_is_detected_or_changes_nothing(data):
    tensor_files.write(Path("file"), tensor_files.copies(TENSORS), "key", "text")
    content = bytearray(Path("file").read_bytes())
    content[-data.draw(st.integers(1, len(content)))] ^= 1 << data.draw(st.integers(0, 7))
    Path("file").write_bytes(content)
    try:
        tensors, text = tensor_files.read(Path("file"), "key")
    except safetensors.SafetensorError:
        return
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
    assert text in ("text", None)  # None if the bit was in the name "__metadata__"


def test_load_rejects_corrupt_model_payload():
    kanext.save(torch.nn.Linear(2, 2), "model")
    Path("model").write_bytes(Path("model").read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="do not match the checksum"):
        kanext.load("model")
