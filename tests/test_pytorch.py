"""Linear layers and convolutions go wherever torch's own go, and on which path."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import TOLERANCE, KernelCalls, assert_near
from markers import needs_jit_trace
from torch import distributed, func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import kanext
from kanext import KAN, KANConv2d, KANLinear
from kanext.layers.whole import curve_layers
from kanext.ops import cpu, reference, routing

MODELS = {
    "linear": (lambda **options: KAN([4, 5, 3], bias=True, **options), (4,)),
    "convolution": (
        lambda **options: nn.Sequential(KANConv2d(2, 3, 3, 2, 1, **options), nn.Flatten()),
        (2, 5, 4),
    ),
}
KERNELS = {"linear": ["forward", "backward"], "convolution": ["convolve", "convolve_backward"]}
_seen = set()
each_model = pytest.mark.parametrize("kind", MODELS)
each_basis = pytest.mark.parametrize("basis", ["bspline", "rbf", "rswaf"])


def make(kind, batch=6, **options):
    build, shape = MODELS[kind]
    model = build(**options)
    for layer in curve_layers(model).values():
        layer.spline_weight.data.normal_()
    _seen.clear()  # the start values of a spline come from its basis
    return model, torch.randn(batch, *shape, dtype=options.get("dtype"))


def gradients(run, model, x):
    x = x.detach().requires_grad_()
    y = run(x)
    return y, *torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()])


@pytest.fixture
def kernels(monkeypatch):
    """The names of the CPU kernels that have run, and "reference" for the plain-torch basis."""

    def spy(module, name, label):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: _seen.add(label) or original(*args))

    for name in ("expand", "forward", "backward", "convolve", "convolve_backward"):
        spy(cpu, name, name)
    spy(reference, "expand", "reference")
    return _seen


@pytest.fixture
def on_reference(monkeypatch):
    def run(function):
        with monkeypatch.context() as patch:
            patch.setattr(routing.library, "BACKENDS", {})
            patch.setattr(routing.shortcuts, "known", {})
            return function()

    return run


@each_model
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_size(kind, backend, kernels):
    torch.compiler.reset()
    model, x = make(kind)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    gradients(compiled, model, x)
    for batch in (7, 19):
        x = torch.randn(batch, *(x.shape[1:] if kind == "linear" else (2, batch + 2, 4)))
        kernels.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            found = gradients(compiled, model, x)
        assert kernels == set(KERNELS[kind])
        torch.testing.assert_close(found, gradients(model, model, x))


@each_model
@each_basis
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_the_knots(kind, basis, dtype, kernels):
    model, x = make(kind, basis=basis, grid_size=300, grid_range=(-3, 3))
    half = copy.deepcopy(model).to(dtype)
    built = make(kind, basis=basis, grid_size=300, grid_range=(-3, 3), dtype=dtype)[0]
    for layers in zip(*(curve_layers(m).values() for m in (model, half, built)), strict=True):
        assert all(layer.spline_weight.dtype == dtype for layer in layers[1:])
        assert all(torch.equal(layer.grid, layers[0].grid) for layer in layers)
    layer, x = next(iter(curve_layers(half).values())), x.to(dtype)
    wide = copy.deepcopy(layer).float()
    for found, expected in zip(
        gradients(layer, layer, x), gradients(wide, wide, x.float()), strict=True
    ):
        assert found.dtype == dtype
        assert_near(found, expected, 2 * torch.finfo(dtype).eps)
    assert kernels == set(KERNELS[kind])


@each_model
def test_half_precision_grids_move_and_are_saved_whole(kind, tmp_path):
    model, x = make(kind, 200, dtype=torch.bfloat16, widen_grid=True)
    model(3 * x), kanext.update_grid(model, x), kanext.refine(model, 10)
    kanext.save(model, tmp_path / "model")
    loaded = kanext.load(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert {layer.grid.dtype for layer in curve_layers(loaded).values()} == {torch.float32}


def test_a_model_saved_with_half_precision_knots_still_loads(tmp_path):
    layer, x = KANLinear(4, 3, dtype=torch.bfloat16), torch.randn(5, 4).bfloat16()
    layer.grid = layer.grid.bfloat16()
    kanext.save(layer, tmp_path / "model")
    fresh = KANLinear(4, 3, dtype=torch.bfloat16)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(kanext.load(tmp_path / "model")(x), layer(x))
    assert torch.equal(fresh(x), layer(x))


@each_model
def test_autocast_runs_the_kernels_and_gives_float32_gradients(kind, kernels):
    model, x = make(kind)
    with torch.autocast("cpu"):
        actual = gradients(model, model, x.bfloat16())
    assert kernels == set(KERNELS[kind])
    assert [t.dtype for t in actual] == [torch.bfloat16] * 2 + [torch.float32] * (len(actual) - 2)
    # The next layer amplifies the rounding of a hidden activation, so the oracle rounds it too.
    for layer in curve_layers(model).values():
        layer.register_forward_hook(lambda module, args, y: y.bfloat16().float())
    expected = gradients(model, model, x.bfloat16().float())
    for result, target in zip(actual, expected, strict=True):
        assert_near(result, target, TOLERANCE[torch.bfloat16])


@each_model
@each_basis
@pytest.mark.parametrize("rows", [1, 40])
def test_a_loss_on_third_derivatives(kind, basis, rows, instruction_set, kernels, on_reference):
    model, x = make(kind, rows, basis=basis, spline_order=5, dtype=torch.float64)

    def derivatives():
        found = [model(x.requires_grad_()).sin()]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=True)
        return *found, *torch.autograd.grad(found[-1].square().sum(), [x, *model.parameters()])

    found = derivatives()
    assert kernels - {"expand"} == set(KERNELS[kind]) and ("expand" in kernels) == (
        kind != "linear"
    )
    for ours, theirs in zip(found, on_reference(derivatives), strict=True):
        assert_near(ours, theirs, 1e-9)


def test_derivatives_beyond_the_kernels(on_reference):
    layer, x = KANLinear(1, 1, basis="rbf").double(), torch.tensor([[0.3]]).double()

    def tenth():
        y = layer(x.requires_grad_())
        for _ in range(10):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    exact = reference.expand(x, layer.grid, layer._basis(), 10) * layer.scaled_spline_weight
    assert_near(
        tenth().sum(), exact.sum() + (layer.base_weight * reference.silu(x, 10)).sum(), 1e-9
    )


TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f)(x),
    "vmap-last": lambda f, x: func.vmap(f, -1)(x.movedim(0, -1)),
    "jacrev": lambda f, x: func.vmap(func.jacrev(f))(x),
    "jacfwd": lambda f, x: func.vmap(func.jacfwd(f))(x),
    "jvp": lambda f, x: func.jvp(f, (x[0],), (x[1],))[1],
    "hessian": lambda f, x: func.hessian(f)(x[0]),
    "rev-fwd": lambda f, x: func.jacrev(func.jacfwd(f))(x[0]),
    "rev-rev": lambda f, x: func.jacrev(func.jacrev(f))(x[0]),
    "third": lambda f, x: func.jacrev(func.hessian(lambda t: f(x[0] + t * x[1])))(x.flatten()[:1]),
    "shared-x": lambda f, x: func.vmap(func.vjp(f, x[0])[1])(x.flatten(1)[:, :3])[0],
    "fwd-fwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x[0]),
}


@each_model
@each_basis
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_training_through_them(kind, basis, name, kernels, on_reference):
    model, x = make(kind, basis=basis, dtype=torch.float64)

    def transformed():
        return TRANSFORMS[name](lambda sample: model(sample[None])[0, :3].sin(), x)

    def run():
        y = transformed()
        return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))

    found = run()
    fused = {"forward", "backward"} if kind == "linear" else {"expand"}
    assert kernels == ({"reference"} if name == "fwd-fwd" else fused)
    torch.testing.assert_close(found, on_reference(run))
    with torch.no_grad():
        torch.testing.assert_close(transformed(), found[0])


@each_model
def test_per_sample_gradients_and_ensembles(kind):
    model, x = make(kind, dtype=torch.float64)

    def output(state, sample):
        return func.functional_call(model, state, sample[None]).sum()

    each = func.vmap(func.grad(output), (None, 0))(dict(model.named_parameters()), x)
    expected = torch.autograd.grad(model(x[2:3]).sum(), list(model.parameters()))
    torch.testing.assert_close([gradient[2] for gradient in each.values()], list(expected))
    members = [model, make(kind, dtype=torch.float64, grid_range=(-2, 3))[0]]
    together = func.vmap(output, (0, None))(func.stack_module_state(members), x[0])
    torch.testing.assert_close(together, torch.stack([member(x[:1]).sum() for member in members]))


def export_with_dynamic_batch(model, x):
    return torch.export.export(model.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])


@each_model
@each_basis
def test_export_with_a_dynamic_batch(kind, basis):
    model, x = make(kind, basis=basis)
    program = export_with_dynamic_batch(model, x)
    assert not any("kanext" in str(node.target) for node in program.graph.nodes)
    for batch in (1, 11):
        x = 2 * torch.randn(batch, *x.shape[1:])
        assert_near(program.module()(x), model(x), 1e-5)


@each_model
@each_basis
def test_onnx_with_a_dynamic_batch(kind, basis, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # has no build for Python 3.15
    model, x = make(kind, basis=basis)
    program = export_with_dynamic_batch(model, x)
    torch.onnx.export(program, (x,), tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (1, 11):
        x = 2 * torch.randn(batch, *x.shape[1:])
        (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        assert_near(torch.from_numpy(y), model(x), 1e-5)


def _trained(model, x, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def _train_a_share(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    for kind in MODELS:
        torch.manual_seed(0)
        model, x = make(kind, 8)
        _trained(nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank])
        torch.save(model.state_dict(), folder / f"{kind}-{rank}")
    distributed.destroy_process_group()


def test_two_processes_of_ddp_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_train_a_share, (tmp_path,), nprocs=2)
    for kind in MODELS:
        torch.manual_seed(0)
        expected = _trained(*make(kind, 8)).state_dict()
        for rank in range(2):
            torch.testing.assert_close(torch.load(tmp_path / f"{kind}-{rank}"), expected)


@each_model
def test_built_on_the_meta_device(kind, kernels):
    model, x = make(kind)
    with torch.device("meta"):
        empty, shadow = make(kind)
    assert empty(shadow).shape == model(x).shape
    empty.load_state_dict(model.state_dict(), assign=True)
    kernels.clear()
    assert torch.equal(empty(x), model(x)) and kernels == {KERNELS[kind][0]}


@each_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant, kernels):
    model, x = make(kind)
    checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    found = x.grad, *(parameter.grad for parameter in model.parameters())
    assert kernels == set(KERNELS[kind])
    torch.testing.assert_close(found, gradients(model, model, x)[1:])


class _Features(torch.utils.data.Dataset):
    def __init__(self, model, x):
        self.model, self.x = model, x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.model(self.x[index]).detach()


@each_model
def test_pickles_and_data_loader_workers(kind):
    model, x = make(kind, 4000)
    expected = model(x)  # large enough that threads have started before the fork
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    loader = DataLoader(_Features(model, x.chunk(2)), None, num_workers=2, timeout=60)
    torch.testing.assert_close(torch.cat(list(loader)), expected)


@each_model
def test_calls_from_several_threads(kind):
    model, _ = make(kind)
    batches = [make(kind, size)[1] for size in (1, 3, 50, 900)] * 8
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: gradients(model, model, x), batches))
    for x, each in zip(batches, found, strict=True):
        for ours, expected in zip(each, gradients(model, model, x), strict=True):
            assert_near(ours, expected, 1e-5)


def test_a_repeated_call_still_sees_every_change():
    layer, x = KANLinear(4, 3), torch.randn(6, 4)
    expected = layer(x)
    with KernelCalls() as calls:
        layer(x)
    assert calls.names == ["forward"]
    torch.testing.assert_close(layer(x.T.contiguous().T), expected)
    torch.testing.assert_close(layer(torch._neg_view(-x)), expected)
    with torch.autograd.forward_ad.dual_level():
        y = layer(torch.autograd.forward_ad.make_dual(x, x))
        assert torch.autograd.forward_ad.unpack_dual(y).tangent is not None
    layer.base_weight.data = layer.base_weight.data.T.contiguous().T
    torch.testing.assert_close([layer(x), layer(x)], [expected] * 2)
    y = layer(x)
    layer.base_weight.data = torch.zeros(2, 2)
    for call in (lambda: layer(x), y.sum().backward):
        with pytest.raises(ValueError, match="base weight has shape"):
            call()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: make_fx(model, pre_dispatch=True)(x),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x, check_trace=False), marks=needs_jit_trace
        ),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["fx", "pre-dispatch", "jit", "export", "compile"],
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_repeated_call_is_still_traced(trace, grad):
    model, x = make("linear")
    with torch.set_grad_enabled(grad):
        model(x), model(x)
        torch.testing.assert_close(trace(model, x)(x + 1), model(x + 1))


def test_transforms_of_an_empty_batch_and_of_outputs_changed_in_place():
    model, x = make("linear")
    assert func.vmap(model)(x[:0]).shape == (0, 3)
    found = func.grad(lambda rows: model(rows).relu_().sum())(x)
    torch.testing.assert_close(
        found, *torch.autograd.grad(model(x.requires_grad_()).relu().sum(), x)
    )


def test_a_tangent_of_another_dtype():
    layer, x = KANLinear(4, 3), torch.randn(6, 4)
    found, expected = (func.jvp(layer, (x,), (tangent,))[1] for tangent in (x.double(), x))
    torch.testing.assert_close(found, expected, check_dtype=False)


def test_two_forward_levels_over_a_backward_pass(on_reference):
    model, x = make("linear", dtype=torch.float64)

    def run():
        _, pull = func.vjp(model, x[0])
        return func.jacfwd(func.jacfwd(lambda g: pull(g.sin())[0].sin()))(x[1, :3])

    torch.testing.assert_close(run(), on_reference(run))
