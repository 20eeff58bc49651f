"""safetensors files with one text and a checksum in their metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from kanext import atomic

_CHECKSUM_KEY = "crc32"


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As `write` needs them: safetensors refuses tensors that are strided or share memory."""
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}


def write(path: Path, tensors: dict[str, Tensor], key: str, text: str) -> None:
    metadata = {key: text, _CHECKSUM_KEY: _compute_checksum(tensors, {key: text})}
    content = safetensors.torch.save(tensors, metadata)
    # safetensors writes metadata keys in random order; equal contents must give equal bytes.
    payload_offset = 8 + int.from_bytes(content[:8], "little")
    fields = json.loads(content[8:payload_offset]) | {"__metadata__": metadata}
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with atomic.replacing(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.write(memoryview(content)[payload_offset:])


def read(
    path: Path, key: str, device: torch.device | str = "cpu"
) -> tuple[dict[str, Tensor], str | None]:
    """Return the tensors and the text. The tensors are copies, so the file does not stay mapped.

    Raises SafetensorError if the file has a checksum that its contents do not match.
    """
    with safetensors.safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        tensors, text = {name: file.get_tensor(name) for name in names}, metadata.get(key)
        expected = metadata.pop(_CHECKSUM_KEY, None)
        if expected is not None and expected != _compute_checksum(tensors, metadata):
            raise safetensors.SafetensorError(f"the contents do not match the checksum {expected}")
        return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}, text


def _compute_checksum(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            # as_strided: a contiguous tensor of one element may have any stride.
            elements = tensor.detach().as_strided([tensor.numel()], [1])
            checksum = zlib.crc32(elements.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
