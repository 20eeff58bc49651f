import itertools

import pytest
import torch
from cases import BASES, CUBIC, KernelCalls, assert_near, family, random_layer
from markers import needs_jit_trace
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import kanext
from kanext import ops
from kanext.ops import Basis, library, reference

each_basis = pytest.mark.parametrize("basis", BASES, ids=family)


def trainable(basis, grid=False):
    tensors = random_layer(basis, 4, 3, 2, 5, torch.float64)
    return [tensor.requires_grad_(grid or index != 1) for index, tensor in enumerate(tensors)]


@pytest.mark.parametrize("basis", [*BASES, Basis("rbf", 0, 0.6), Basis("rswaf", 0, 0.6)], ids=str)
@pytest.mark.parametrize("grid", [False, True], ids=["fixed grid", "trained grid"])
def test_gradcheck_and_gradgradcheck(basis, grid):
    def layer(*tensors):
        return ops.layer(*tensors, basis)

    assert gradcheck(layer, trainable(basis, grid), check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(layer, trainable(basis, grid), check_batched_grad=True)


@each_basis
@pytest.mark.parametrize("derivative", [0, 1])
@pytest.mark.parametrize("grid", [False, True], ids=["fixed grid", "trained grid"])
def test_gradcheck_of_the_expansion(basis, derivative, grid):
    def expand(x, knots):
        return ops.expand(x, knots, basis, derivative)

    assert gradcheck(expand, trainable(basis, grid)[:2])
    assert gradgradcheck(expand, trainable(basis, grid)[:2])


def test_every_subset_of_gradients():
    tensors = trainable(CUBIC)
    leaves = [tensors[0], *tensors[2:]]
    expected = torch.autograd.grad(reference.layer(*tensors, CUBIC).sum(), leaves)
    for wanted in itertools.product([False, True], repeat=4):
        if any(wanted):
            with KernelCalls() as kernels:
                y = ops.layer(*tensors, CUBIC).sum()
                found = torch.autograd.grad(y, list(itertools.compress(leaves, wanted)))
            assert kernels.names == ["forward", "backward"]
            assert kernels.calls[1][1][1] == list(wanted)
            torch.testing.assert_close(found, tuple(itertools.compress(expected, wanted)))


def test_an_input_gradient_computes_no_weight_gradient():
    model, x = kanext.KAN([4, 5, 3]), torch.randn(6, 4, requires_grad=True)
    with KernelCalls() as kernels:
        torch.autograd.grad(model(x).sum(), x)
    wanted = [args[1] for name, args in kernels.calls if name == "backward"]
    assert wanted == [[True, False, False, False]] * 2


def test_backward_keeps_only_the_input_and_the_state():
    layer, x = kanext.KANLinear(4, 5), torch.randn(2, 6, 4, requires_grad=True)
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.data_ptr()), lambda t: t):
        layer(x)
    assert kept == {tensor.data_ptr() for tensor in (x, *layer.state_dict().values())}


@each_basis
def test_higher_derivatives_of_a_layer_applied_twice(basis):
    tensors = [
        t.requires_grad_(t.ndim == 3) for t in random_layer(basis, 4, 3, 3, 6, torch.float64)
    ]
    x, weight = tensors[0].requires_grad_(), tensors[2]

    def derivatives(layer):
        found = [layer(layer(*tensors, basis).tanh(), *tensors[1:], basis)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), [weight, x], create_graph=True)
        return found

    for found, expected in zip(derivatives(ops.layer), derivatives(reference.layer), strict=True):
        assert_near(found, expected, 1e-9)


def test_weights_changed_through_data_are_seen():
    layer, x = kanext.KANLinear(4, 5), torch.randn(6, 4)
    layer(x)
    layer.spline_weight.data.zero_()
    torch.testing.assert_close(layer(x), torch.nn.functional.silu(x) @ layer.base_weight.T)


def test_transforms_and_forward_mode():
    layer, x = kanext.KANLinear(3, 2).double(), torch.randn(3).double()
    jacobian = torch.autograd.functional.jacobian(layer, x)
    torch.testing.assert_close(torch.func.jacrev(layer)(x), jacobian)
    torch.testing.assert_close(torch.func.jacfwd(layer)(x), jacobian)
    hessian = torch.autograd.functional.hessian(lambda v: layer(v)[0], x)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(layer))(x)[0], hessian)
    with forward_ad.dual_level():
        y = layer(forward_ad.make_dual(x, torch.ones_like(x)))
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, jacobian.sum(1))


@pytest.mark.parametrize("shape", [(7, 4), (2, 7, 4)], ids=str)
def test_compile_and_export_agree_with_eager(shape):
    model, x = kanext.KAN([4, 5, 3]), torch.randn(shape, requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    leaves = [x, *model.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(compiled(x).square().sum(), leaves),
        torch.autograd.grad(model(x).square().sum(), leaves),
    )
    other = torch.randn(shape)
    torch.testing.assert_close(
        torch.export.export(model, (x.detach(),)).module()(other), model(other)
    )


def test_operators_pass_opcheck():
    tensors = random_layer(CUBIC, 4, 3, 2)
    backward = torch.randn(4, 2), [True] * 4, 0, *tensors, *CUBIC
    torch.library.opcheck(library.backward.registered, backward)
    torch.library.opcheck(library.expand.registered, (*trainable(CUBIC)[:2], 1, *CUBIC))
    torch.library.opcheck(
        library.forward.registered, (*trainable(CUBIC), None, torch.float64, *CUBIC)
    )


def test_compiled_models_run_on_the_kernels():
    seen = []

    def backend(graph, _inputs):
        seen.extend(node.target for node in graph.graph.nodes)
        return graph

    model, x = kanext.KAN([4, 5, 3]).double(), torch.randn(6, 4).double().requires_grad_()
    assert gradgradcheck(torch.compile(model, backend=backend, fullgraph=True), x)
    assert library.forward.registered in seen


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        pytest.param(lambda f, x: torch.jit.trace(f, x), marks=needs_jit_trace),
    ],
    ids=["fx", "jit"],
)
def test_traced_models_keep_their_gradients(trace):
    model, x = kanext.KAN([4, 5, 3]), torch.randn(6, 4, requires_grad=True)
    traced = trace(model, torch.randn(6, 4))
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (traced, model)))


def test_tensors_whose_memory_is_not_their_value():
    layer, x = kanext.KANLinear(4, 3), torch.randn(6, 4, requires_grad=True)
    torch.testing.assert_close(layer(torch._neg_view(x)), layer(-x))
    layer(x).backward(torch._efficientzerotensor(6, 3))
    assert not x.grad.any()


def test_batched_and_dual_gradients_of_a_gradient():
    layer, x = kanext.KANLinear(3, 2).double(), torch.randn(1, 3).double().requires_grad_()
    hessians = (
        torch.autograd.functional.hessian(lambda v: layer(v).sum(), x, vectorize=vectorize)
        for vectorize in (False, True)
    )
    torch.testing.assert_close(*hessians)
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)

    def pull(v):
        return torch.autograd.grad(slope, layer.spline_weight, v, create_graph=True)[0]

    picks = torch.eye(3).double()[:, None]
    expected = torch.stack([pull(v) for v in picks])
    torch.testing.assert_close(torch.vmap(pull)(picks), expected)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(pull(forward_ad.make_dual(picks[0], picks[1]))).tangent
        y = torch.vmap(layer)(forward_ad.make_dual(x, picks[0]))
        tangent = forward_ad.unpack_dual(y).tangent
    torch.testing.assert_close(found, expected[1])
    torch.testing.assert_close(tangent, torch.func.jvp(layer, (x,), (picks[0],))[1])
