"""Collective operations that keep the replicas and shards of a layer consistent."""

import sys

import torch
from torch import Tensor, distributed, nn


def get_world_size() -> int:
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_initialized else 1


def is_sharded(tensor: object) -> bool:
    """Return True for a DTensor, without importing its slow-loading module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_data_parallel(model: nn.Module) -> bool:
    """Return False for a plain model, which each rank of a process group trains on its own."""
    is_replicated = any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())
    return is_replicated or any(map(is_sharded, model.parameters()))


def reshard_model(model: nn.Module) -> None:
    """FSDP keeps the root's parameters unsharded after a forward pass without a backward pass."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def average_over_ranks(value: Tensor) -> Tensor:
    total = value.detach().clone()
    distributed.all_reduce(total)
    return total / get_world_size()


def gather_tensor(tensor: Tensor) -> Tensor:
    """Return the full value of a tensor that may be sharded."""
    if not is_sharded(tensor):
        return tensor
    full: Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return full


def copy_full_tensor(destination: Tensor, source: Tensor) -> None:
    """Copy the unsharded `source` into a `destination` that may be sharded."""
    if is_sharded(destination):
        from torch.distributed.tensor import distribute_tensor

        layout = destination.device_mesh, destination.placements  # type: ignore[attr-defined]
        source = distribute_tensor(source.expand(destination.shape).contiguous(), *layout)
    destination.copy_(source)


def gather_rows(rows: Tensor) -> Tensor:
    """Concatenate the `rows` of all ranks, whose row counts may differ."""
    counts = rows.new_zeros(get_world_size(), dtype=torch.int64)
    counts[distributed.get_rank()] = len(rows)
    distributed.all_reduce(counts)
    padded = rows.new_zeros(max(1, int(counts.max())), rows.shape[1])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    distributed.all_gather(parts, padded)
    return torch.cat([part[:count] for part, count in zip(parts, counts.tolist(), strict=True)])
