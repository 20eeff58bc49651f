"""The fused layer against the float64 reference, on every instruction set."""

import pytest
import torch
from cases import (
    BASES,
    CUBIC,
    LAYOUTS,
    assert_matches_reference,
    family,
    random_layer,
    results,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from kanext import ops
from kanext.ops import Basis, reference

each_basis = pytest.mark.parametrize("basis", BASES, ids=family)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@each_basis
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 3), (1, 64, 64), (37, 5, 3), (33, 67, 197), (1100, 3, 17), (20, 9, 700), (530, 40, 33)],
    ids=str,
)
def test_shapes(instruction_set, basis, dtype, shape):
    assert_matches_reference(random_layer(basis, *shape, dtype=dtype), basis)


@each_dtype
@pytest.mark.parametrize("uniform", [True, False])
@pytest.mark.parametrize("degree", range(1, 8))
def test_degrees(instruction_set, degree, uniform, dtype):
    basis = Basis("bspline", degree)
    assert_matches_reference(random_layer(basis, 70, 11, 70, 5 + degree, dtype, uniform), basis)


@each_basis
@pytest.mark.parametrize("size", [2, 23, 103, 1003])
def test_grid_sizes(instruction_set, basis, size):
    assert_matches_reference(random_layer(basis, 50, 5, 40, size), basis)


@settings(max_examples=150)
@given(
    basis=st.sampled_from([*BASES, Basis("bspline", 1), Basis("bspline", 5), Basis("rbf", 0, 0.7)]),
    shape=st.tuples(
        st.integers(2, 70), st.integers(1, 40), st.integers(2, 150), st.integers(2, 35)
    ),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    isa=st.sampled_from(ops.instruction_sets()),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 1000),
)
def test_any_layer(basis, shape, dtype, isa, options, seed):
    torch.manual_seed(seed)
    x, grid, weight, scaler, base = random_layer(basis, *shape, dtype)
    one_grid, scaled, based = options
    tensors = [x, grid[0] if one_grid else grid, weight]
    with ops.use_instruction_set(isa):
        assert_matches_reference(
            [*tensors, scaler if scaled else None, base if based else None], basis
        )


@settings(max_examples=100)
@given(
    basis=st.sampled_from([*BASES, *(Basis("bspline", degree) for degree in (1, 2, 4, 5))]),
    shape=st.tuples(
        st.integers(1, 4), st.sampled_from([7, 30, 601]), st.integers(9, 70), st.integers(4, 60)
    ),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    isa=st.sampled_from(ops.instruction_sets()),
    options=st.tuples(st.booleans(), st.booleans()),
    layout=st.sampled_from(list(LAYOUTS.values())),
)
def test_few_rows(basis, shape, dtype, isa, options, layout):
    torch.manual_seed(sum(shape))
    x, grid, weight, *rest = random_layer(basis, *shape, dtype)
    rest = [tensor if wanted else None for tensor, wanted in zip(rest, options, strict=True)]
    grad_y = layout(torch.randn(len(x), len(weight), dtype=dtype))
    with ops.use_instruction_set(isa):
        assert_matches_reference([layout(x), grid, weight, *rest], basis, grad_y)


@each_basis
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    "shape", [(2, 900, 70, 30), (40, 300, 70), (9000, 2, 5), (600, 50, 530)], ids=str
)
def test_threads_agree_and_repeat_to_the_bit(set_threads, basis, threads, shape):
    set_threads(threads)
    tensors, grad_y = random_layer(basis, *shape), torch.randn(shape[0], shape[2])
    assert_matches_reference(tensors, basis, grad_y)
    first = results(ops.layer, tensors, basis, grad_y)
    for _ in range(3):
        assert all(map(torch.equal, first, results(ops.layer, tensors, basis, grad_y)))


@each_basis
@pytest.mark.parametrize("shape", [(300_000, 2, 3), (8, 20_000, 3), (8, 3, 20_000)], ids=str)
def test_long_sums_keep_their_accuracy(basis, shape):
    x, grid, *parameters = random_layer(basis, *shape)
    positive = [parameter.abs() for parameter in parameters]  # so that errors pile up
    assert_matches_reference([x, grid, *positive], basis, torch.full((shape[0], shape[2]), 0.1))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides(instruction_set, layout):
    tensors = [layout(tensor) for tensor in random_layer(CUBIC, 45, 19, 21)]
    assert_matches_reference(tensors, CUBIC, layout(torch.randn(45, 21)))


def test_expanded_scalars(instruction_set):
    x, *rest = random_layer(CUBIC, 45, 19, 21)
    assert_matches_reference([x[:, :1].expand_as(x), *rest], CUBIC, torch.ones(()).expand(45, 21))


@each_basis
@pytest.mark.parametrize("leading", [(), (3, 4), (2, 1, 5), (0,), (3, 0)], ids=str)
def test_leading_dimensions_and_empty_batches(basis, leading):
    _, *rest = random_layer(basis, 1, 6, 4)
    assert_matches_reference([torch.randn(*leading, 6), *rest], basis)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_inputs_on_and_next_to_the_knots(instruction_set, degree):
    basis = Basis("bspline", degree)
    _, grid, *rest = random_layer(basis, 1, 6, 4)
    on, far = grid.T, torch.tensor(9.0)
    x = torch.cat([on, on.nextafter(far), on.nextafter(-far)])
    assert_matches_reference([x, grid, *rest], basis)


def test_repeated_knots(instruction_set):
    x, _, *rest = random_layer(CUBIC, 60, 3, 4)
    grid = torch.tensor([-1.0, -1, -1, -1, 0, 0, 0.5, 0.5, 1, 1, 1, 1]).repeat(3, 1)
    assert_matches_reference([torch.cat([x, grid.T]), grid, *rest], CUBIC)


@each_basis
@each_dtype
@pytest.mark.parametrize("layer", [ops.layer, reference.layer], ids=["kernel", "reference"])
def test_far_inputs_leave_the_base_branch_alone(instruction_set, layer, basis, dtype):
    _, grid, weight, scaler, base = random_layer(basis, 1, 3, 5, dtype=dtype)
    for far in (500.0, -500.0, 1e30, -1e30):
        x = torch.full((2, 3), far, dtype=dtype)
        y, grad_x, grad_weight, *_ = results(
            layer, [x, grid, weight, scaler, base], basis, torch.ones(2, 5, dtype=dtype)
        )
        torch.testing.assert_close(y, x.relu() @ base.T)
        torch.testing.assert_close(grad_x, (x > 0) * base.sum(0))
        assert not grad_weight.any()
    x = torch.tensor([[torch.inf, -torch.inf, 3e38]], dtype=dtype)
    for result in results(layer, [x, grid, weight, scaler, None], basis, x.new_ones(1, 5))[:-1]:
        assert not result.any()


@each_basis
@pytest.mark.parametrize("based", [True, False])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_stays_in_its_row(instruction_set, basis, based, bad):
    x, grid, weight, scaler, base = random_layer(basis, 40, 20, 21)
    rest, grad_y = [grid, weight, scaler, base if based else None], torch.randn(40, 21)
    clean_y, clean_grad, *_ = results(ops.layer, [x, *rest], basis, grad_y)
    x[17, 3] = bad
    y, grad_x, *_ = results(ops.layer, [x, *rest], basis, grad_y)
    others = torch.arange(40) != 17
    assert torch.equal(y[others], clean_y[others])
    assert torch.equal(grad_x[others], clean_grad[others])
    expected = reference.layer(x, *rest, basis)
    torch.testing.assert_close(y[17], expected[17], equal_nan=True, rtol=1e-4, atol=1e-4)
    if bad != bad:
        assert y[17].isnan().all() and grad_x[17, 3].isnan()
    # Nothing of it lingers in the scratch memory.
    assert_matches_reference(random_layer(basis, 5, 7, 3), basis)


@pytest.mark.parametrize("size", [8, 400])
def test_broken_knots_harm_only_their_own_input(instruction_set, size):
    x, grid, *rest = random_layer(CUBIC, 40, 4, 5, size)
    _, grad_x, grad_weight, *_ = results(ops.layer, [x, grid, *rest], CUBIC, torch.ones(40, 5))
    grid[1], grid[2] = torch.nan, torch.randn_like(grid[2])
    broken = results(ops.layer, [x, grid, *rest], CUBIC, torch.ones(40, 5))
    assert torch.equal(broken[1][:, ::3], grad_x[:, ::3])
    assert torch.equal(broken[2][:, ::3], grad_weight[:, ::3])
