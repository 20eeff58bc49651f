"""Every CUDA algorithm against the float64 reference, on the emulator and on a GPU."""

import pytest
import torch
from cases import (
    BASES,
    CUBIC,
    LAYOUTS,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    family,
    random_grid,
    random_layer,
    results,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kanext import ops
from kanext.ops import Basis, cuda, reference
from kanext.ops.cuda import cublas

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
each_basis = pytest.mark.parametrize("basis", BASES, ids=family)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_matches_or_is_refused(route, tensors, basis):
    if route.endswith("mma") and (tensors[0].dtype == torch.float64 or basis.degree > 3):
        with pytest.raises(ValueError, match="does not support"):
            ops.layer(*tensors, basis)
    else:
        assert_matches_reference(tensors, basis)


@pytest.fixture
def layer(cuda_device):
    def make(*args, **kwargs):
        return [tensor.to(cuda_device) for tensor in random_layer(*args, **kwargs)]

    return make


@each_basis
@each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 9), (131, 17, 3), (35, 9, 133)], ids=str)
def test_routes(layer, route, basis, dtype, shape):
    tensors = layer(basis, *shape, dtype=dtype)
    assert_matches_or_is_refused(route, tensors, basis)


@each_basis
@pytest.mark.parametrize("shape", [(131, 17, 3), (35, 9, 133), (140, 36, 264)], ids=str)
def test_tf32(layer, tensor_route, allow_tf32, basis, shape):
    allow_tf32()
    assert_matches_reference(layer(basis, *shape), basis)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(128, 14, 128), (130, 37, 72), (300, 2, 8), (700, 32, 256), (9, 200, 264)], ids=str
)
def test_whole_tiles_and_aligned_rows(layer, route, dtype, shape):
    x, grid, *rest = layer(CUBIC, *shape, dtype=dtype)
    grid = grid.float()
    grid[:16] = torch.linspace(-2, 2, 12)  # the closed form, beside the general one
    assert_matches_reference([x, grid, *rest], CUBIC)


@pytest.mark.parametrize("uniform", [True, False])
@pytest.mark.parametrize("degree", range(1, 6))
def test_degrees_on_and_between_the_knots(layer, route, degree, uniform):
    basis = Basis("bspline", degree)
    x, grid, *rest = layer(basis, 20, 3, 5, 5 + degree, uniform=uniform)
    assert_matches_or_is_refused(route, [torch.cat([x, grid.T]), grid, *rest], basis)


@pytest.mark.parametrize("degree", range(1, 4))
def test_repeated_knots(layer, route, degree):
    basis = Basis("bspline", degree)
    x, grid, *rest = layer(basis, 20, 3, 5, 13)
    grid[:, 1], grid[:, 6:10], grid[:, -2] = grid[:, 0], grid[:, 6:7].clone(), grid[:, -1]
    assert_matches_reference([torch.cat([x, grid.T]), grid, *rest], basis)


@each_basis
@pytest.mark.parametrize("size", [2, 23, 63])
@pytest.mark.parametrize("uniform", [True, False])
def test_grid_sizes(layer, route, basis, size, uniform):
    assert_matches_reference(layer(basis, 40, 3, 5, size, uniform=uniform), basis)


@pytest.mark.parametrize(
    ("name", "size"), [("gather", 103), ("gather", 300), ("gather", 600), ("cublas", 1100)]
)
def test_grids_that_strain_shared_memory(layer, name, size):
    with ops.use_cuda_route(name):
        assert_matches_reference(layer(CUBIC, 40, 2, 35, size), CUBIC)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    basis=st.sampled_from([*BASES, Basis("bspline", 1), Basis("bspline", 5), Basis("rbf", 0, 0.7)]),
    shape=st.tuples(
        st.integers(8, 140), st.integers(1, 34), st.integers(2, 70), st.integers(2, 14)
    ),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 1000),
)
def test_any_layer(layer, route, basis, shape, options, seed):
    torch.manual_seed(seed)
    x, grid, weight, scaler, base = layer(basis, *shape)
    one_grid, scaled, based = options
    tensors = [x, grid[0] if one_grid else grid, weight]
    tensors += [scaler if scaled else None, base if based else None]
    assert_matches_or_is_refused(route, tensors, basis)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides(layer, route, layout):
    tensors = [layout(tensor) for tensor in layer(CUBIC, 21, 5, 8)]
    assert_matches_reference(tensors, CUBIC, layout(torch.randn(21, 8).to(tensors[0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_batches_of_several_chunks(layer, monkeypatch, dtype):
    monkeypatch.setattr(cublas, "CHUNK_BYTES", 1)
    with ops.use_cuda_route("cublas"):
        assert_matches_reference(layer(CUBIC, 600, 3, 5, dtype=dtype), CUBIC)


def test_long_batches_are_summed_in_runs(layer, route):
    # On the emulator these edges fill the GPU, so the rows are not split and take two runs.
    x, grid, weight, scaler, base = layer(CUBIC, 4200, 13, 2, size=16)
    parameters = [weight.requires_grad_(), scaler.requires_grad_(), base.requires_grad_()]
    grad_y = torch.randn(4200, 2).to(x)
    found = torch.ops.kanext.backward(
        grad_y, [False, True, True, True], 0, x, grid, *parameters, *CUBIC
    )
    doubles = [tensor.cpu().double() for tensor in (x, grid, *parameters)]
    expected = results(reference.layer, doubles, CUBIC, grad_y.cpu().double())
    for actual, wanted in zip(found[1:], expected[2:], strict=True):
        assert_near(actual, wanted, TOLERANCE[x.dtype])


def test_each_parameter_gradient_alone_and_that_of_the_centres(layer, route):
    basis = Basis("rswaf", width=0.6)
    tensors = layer(basis, 9, 3, 4)
    doubles = [tensor.cpu().double().requires_grad_() for tensor in tensors]
    reference.layer(*doubles, basis).sum().backward()
    for index in range(1, 5):
        leaves = [t.detach().requires_grad_(n == index) for n, t in enumerate(tensors)]
        ops.layer(*leaves, basis).sum().backward()
        assert_near(leaves[index].grad, doubles[index].grad, TOLERANCE[torch.float32])


@each_basis
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1e30])
@pytest.mark.parametrize("uniform", [True, False])
def test_a_bad_value_stays_in_its_row_and_runs_repeat(layer, route, basis, bad, uniform):
    x, grid, weight, scaler, _ = layer(basis, 9, 8, 5, uniform=uniform)
    rest, grad_y = [grid, weight, scaler, None], torch.randn(9, 5).to(x)
    clean = results(ops.layer, [x, *rest], basis, grad_y)[:-1]
    assert all(map(torch.equal, clean, results(ops.layer, [x, *rest], basis, grad_y)))
    x[4] = bad
    others = torch.arange(9) != 4
    for found, before in zip(
        results(ops.layer, [x, *rest], basis, grad_y), clean[:2], strict=False
    ):
        assert torch.equal(found[others], before[others])
        assert found[4].isnan().all() if bad != bad else not found[4].any()


@pytest.mark.parametrize("has_base", [True, False])
def test_nan_reaches_every_coefficient_of_its_input(layer, route, has_base):
    x, grid, weight, scaler, base = layer(CUBIC, 9, 3, 4, size=13, uniform=True)
    x[4, 1] = torch.nan
    tensors = [x, grid, weight, scaler, base if has_base else None]
    grad_weight = results(ops.layer, tensors, CUBIC, torch.ones(9, 4).to(x))[2]
    assert grad_weight[:, 1].isnan().all() and grad_weight[:, ::2].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES[:1] + DTYPES[2:], ids=str)
@pytest.mark.parametrize("shape", [(400, 9, 72), (400, 9, 133), (5, 150, 11)], ids=str)
def test_the_bias_is_fused(layer, route, dtype, shape):
    tensors = layer(CUBIC, *shape, dtype=dtype)
    bias = (10 * torch.randn(shape[2])).to(tensors[0]).requires_grad_()
    y, grad_y = ops.layer(*tensors, CUBIC, bias), torch.randn(shape[::2]).to(tensors[0])
    assert "Layer" in y.grad_fn.name()
    y.backward(grad_y)
    expected = reference.layer(*(tensor.double() for tensor in tensors), CUBIC) + bias
    assert_near(y, expected, TOLERANCE[dtype])
    assert_near(bias.grad, grad_y.double().sum(0), TOLERANCE[dtype])


def test_no_sum_rounds_at_the_magnitude_of_the_bias(layer, route):
    """Proofs charge the bias one rounding. Each stage's sum here is below half an ulp of it."""
    x, grid, weight, *_ = layer(CUBIC, 400, 256, 8, uniform=True)
    tensors = x.clamp(-0.5, 0.5), grid, torch.full_like(weight, 2**-28), None, None
    y = ops.layer(*tensors, CUBIC, torch.ones(8).to(x))
    assert (y == 1 + 2**-20).all()


@pytest.mark.parametrize("output_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensor_cores_refuse_an_input_that_they_would_misread(layer, tensor_route, output_dtype):
    x, *rest = layer(CUBIC, 9, 8, 8)
    with pytest.raises(ValueError, match="does not support"):
        torch.ops.kanext.forward(x.half(), *rest, None, output_dtype, *CUBIC)


@each_basis
@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("x_dtype", DTYPES[:1] + DTYPES[2:], ids=str)
@pytest.mark.parametrize("input_count", [20, 21])
def test_autocast_casts_nothing_but_the_products(layer, route, basis, dtype, x_dtype, input_count):
    x, *rest = layer(basis, 37, input_count, 24)
    tensors, grad_y = [x.to(x_dtype), *rest], torch.randn(37, 24).to(x.device, dtype)
    with torch.autocast(x.device.type, dtype):
        actual = results(ops.layer, tensors, basis, grad_y)
    assert [tensor.dtype for tensor in actual] == [dtype, x_dtype, *[torch.float32] * 3]
    expected = results(reference.layer, [t.double() for t in tensors], basis, grad_y.double())
    for result, target in zip(actual, expected, strict=True):
        assert_near(result, target, max(TOLERANCE[dtype], TOLERANCE[result.dtype]))


@each_basis
@pytest.mark.parametrize("name", ["gather", "cublas"])
def test_higher_derivatives_are_fused(layer, monkeypatch, basis, name):
    x, grid, *parameters = layer(basis, 40, 5, 7, dtype=torch.float64)

    def compute_gradients(run_layer):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
        value = run_layer(leaves[0], grid, *leaves[1:], basis)
        for _ in range(2):
            (value,) = torch.autograd.grad(value.sin().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(value.square().sum(), leaves)

    expected = compute_gradients(reference.layer)
    monkeypatch.delattr(reference, "expand")
    monkeypatch.delattr(cuda, "expand")
    with ops.use_cuda_route(name):
        for actual, target in zip(compute_gradients(ops.layer), expected, strict=True):
            assert_near(actual, target, 1e-10)


@pytest.mark.parametrize("size", [8, 23, 103])
@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-4])
@pytest.mark.parametrize("low", [-1, 0.1, 30])
def test_basis_values_keep_the_rounding_bound_of_proofs(
    cuda_device, tensor_route, size, jitter, low
):
    """Knots near the limit of the closed form; an identity weight returns the basis itself."""
    steps = torch.arange(size + 4).double() + jitter * (2 * torch.rand(size + 4) - 1)
    grid = (low + steps * 2 / (size - 3)).float()
    x = torch.cat([grid, low + 3.5 * torch.rand(200)])[:, None]
    tensors = [t.to(cuda_device) for t in (x, grid, torch.eye(size)[:, None])]
    actual = ops.layer(*tensors, None, None, CUBIC).cpu()
    expected = reference.expand(x.double(), grid.double(), CUBIC)[:, 0]
    assert (actual - expected).abs().max() <= 32 * 2**-23  # half of what proofs allow


def test_half_precision_survives_large_inputs(layer, route):
    x, grid, weight, scaler, base = layer(CUBIC, 9, 3, 4, dtype=torch.float16)
    x[0, 0] = 3e4
    tensors = [x, grid, weight, scaler, base / 8]
    assert_matches_reference(tensors, CUBIC, torch.randn(9, 4).to(x) / 8)


@each_basis
@each_dtype
def test_expansion(cuda_device, basis, dtype):
    x, grid = (torch.randn(45, 7) * 1.5).to(dtype), random_grid(basis, 7, 9).to(dtype)
    x[0, :2] = torch.tensor([torch.inf, torch.nan])
    for derivative in range(4):
        found = ops.expand(x.to(cuda_device), grid.to(cuda_device), basis, derivative).cpu()
        expected = reference.expand(x.double(), grid.double(), basis, derivative)
        assert torch.equal(found.isnan(), expected.isnan())
        assert_near(found.nan_to_num(), expected.nan_to_num(), TOLERANCE[dtype])
