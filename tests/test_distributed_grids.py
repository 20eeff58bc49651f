"""Grid changes under DDP and FSDP2, on two gloo ranks, against one unwrapped model."""

import copy
from datetime import timedelta

import pytest
import torch
from cases import assert_near
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import kanext
from kanext import KAN, KANConv1d, KANLinear


def create_model(**options):
    torch.manual_seed(0)
    model = KAN([4, 5, 3], dtype=torch.float64, **options)
    for layer in model.layers:
        layer.spline_weight.data.normal_()
    return model


def shard_model(model, per_layer=True):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.layers, model) if per_layer else (model,):
        fully_shard(module, mesh=mesh)
    return model


def run_step(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def check_ddp_grid_changes(x, rank):
    local_x = x.split([40, 24])[rank]
    for change in (
        lambda model, x, **options: model.update_grid(x, **options),
        lambda model, x, **options: model.layers[0].update_grid(x, **options),
        lambda model, x, **options: model.refine(5, x, **options),
    ):
        model, expected = create_model(), create_model()
        wrapper = DistributedDataParallel(model)
        change(model, local_x), change(expected, x, synchronize=False)
        run_step(wrapper, x.chunk(2)[rank]), run_step(expected, x)
        assert_near(model(x), expected(x), 1e-8)


def check_ddp_fit(x, rank):
    model, y = create_model(), x[:, :3].sin()  # trained, and x covers half of its range
    history = kanext.fit(
        DistributedDataParallel(model), x.chunk(2)[rank], y.chunk(2)[rank], steps=2
    )
    outputs = [torch.empty_like(y) for _ in range(2)]
    distributed.all_gather(outputs, model(x).detach())
    assert torch.equal(*outputs)
    assert history.loss[-1] == pytest.approx((outputs[0] - y).square().mean().item())
    if rank == 0:  # a plain model needs no other rank
        kanext.fit(create_model(), x, y, steps=1)


def check_stale_ddp_wrapper(x, rank):
    for find_unused in (False, True):
        model = create_model()
        wrapper = DistributedDataParallel(model, find_unused_parameters=find_unused)
        model.refine(10)
        with pytest.raises(RuntimeError):
            for _ in range(2):
                run_step(wrapper, x.chunk(2)[rank])
        del wrapper
    model, expected = create_model(), create_model()
    model.refine(10), expected.refine(10)
    run_step(DistributedDataParallel(model), x.chunk(2)[rank]), run_step(expected, x)
    assert_near(model(x), expected(x), 1e-8)


def check_fsdp_grid_changes(x, rank):
    for per_layer in (True, False):
        expected = create_model(widen_grid=True)
        model = shard_model(copy.deepcopy(expected), per_layer)
        for scale in (3, 6):
            run_step(model, scale * x.chunk(2)[rank]), run_step(expected, scale * x)
        model.update_grid(x.chunk(2)[rank]), expected.update_grid(x, synchronize=False)
        run_step(model, x.chunk(2)[rank]), run_step(expected, x)
        with torch.no_grad():
            assert_near(model.eval()(x), expected.eval()(x), 1e-8)
        with pytest.raises(TypeError, match="refine before fully_shard"):
            model.refine(10)


def check_fsdp_meta_initialization(x, rank):
    torch.manual_seed(rank)
    with torch.device("meta"):
        model = nn.Sequential(
            KANLinear(4, 5, bias=True), KANConv1d(4, 5, 2, basis="rbf"), kanext.FastKANLayer(4, 5)
        )
    shard_model(model, per_layer=False).to_empty(device="cpu")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(parameter.full_tensor().isfinite().all() for parameter in model.parameters())
    assert torch.equal(model[0].grid, KANLinear(4, 5).grid)
    assert 1e-3 < model[0].spline_weight.full_tensor().std() < 0.1
    assert torch.equal(model[2].rbf.grid.full_tensor(), torch.linspace(-2, 2, 8))


def check_widening(x, rank):
    layer = KANLinear(1, 1, widen_grid=True)
    layer(torch.tensor([[(-3.0, 5.0)[rank]]]))
    assert not layer.beyond_range(torch.tensor([[-3.0], [5.0]])).any()


def run_rank(rank, directory):
    distributed.init_process_group(
        "gloo", f"file://{directory}/store", timedelta(seconds=300), world_size=2, rank=rank
    )
    x = torch.rand(64, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for check in (
        check_widening,
        check_ddp_grid_changes,
        check_ddp_fit,
        check_fsdp_grid_changes,
        check_fsdp_meta_initialization,
        check_stale_ddp_wrapper,
    ):
        check(x, rank)
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
