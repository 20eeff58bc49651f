"""Random layers, and the comparison of a kernel with the float64 reference."""

from functools import partial

import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kanext import ops
from kanext.ops import Basis, cuda, library, reference
from kanext.ops.cuda.device import allows_tf32

CUBIC = Basis("bspline", 3)
BASES = [CUBIC, Basis("rbf"), Basis("rswaf")]
# Of the largest value. The half-precision ones are twice the type's epsilon.
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12, torch.float16: 2**-9, torch.bfloat16: 2**-6}
NAMES = ["y", "grad x", "grad weight", "grad scaler", "grad base"]
LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every other column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "every other row": lambda t: t.repeat_interleave(2, 0)[::2],
    "unaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t),
    "one row expanded": lambda t: t[:1].expand_as(t),
}


def family(value):
    return value.family if isinstance(value, Basis) else None


def random_grid(basis, inputs, size, uniform=False):
    points = size + (basis.degree + 1 if basis.family == "bspline" else 0)
    grid = torch.linspace(-2, 2, points).repeat(inputs, 1)
    return grid if uniform else grid + (torch.rand_like(grid) - 0.5) * (3 / points)


def random_layer(basis, rows, inputs, outputs, size=8, dtype=torch.float32, uniform=False):
    """[x, grid, weight, scaler, base]; some of x lies outside the grid."""
    tensors = [
        torch.randn(rows, inputs) * 1.2,
        random_grid(basis, inputs, size, uniform),
        torch.randn(outputs, inputs, size),
        torch.randn(outputs, inputs),
        torch.randn(outputs, inputs),
    ]
    return [tensor.to(dtype) for tensor in tensors]


def random_convolution(basis, shape, outputs, kernel, groups=1, size=8, dtype=torch.float32):
    """`random_layer` for an x of this shape."""
    edges = outputs, *kernel, shape[1] // groups
    tensors = [
        torch.randn(shape) * 1.2,
        random_grid(basis, shape[1], size),
        torch.randn(*edges, size),
        torch.randn(edges),
        torch.randn(edges),
    ]
    return [tensor.to(dtype) for tensor in tensors]


def sliding(axes, stride=1, padding=1, dilation=1, groups=1, zeros=True):
    """A `Geometry` that is the same along each axis."""
    return ops.Geometry(*[(n,) * axes for n in (stride, padding, padding, dilation)], groups, zeros)


@st.composite
def convolutions(draw, max_channels=5):
    """(the shape of x, outputs, kernel, geometry), with every awkward mix of settings."""
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    kernel = each(1, 4)
    geometry = ops.Geometry(
        each(1, 3), each(0, 4), each(0, 4), each(1, 3), groups, draw(st.booleans())
    )
    spans = zip(
        geometry.reach(kernel),
        geometry.before,
        geometry.after,
        each(0, [60, 20, 5][axes - 1]),
        strict=True,
    )
    size = [max(1, reach - before - after) + more for reach, before, after, more in spans]
    channels = st.integers(1, max_channels).map(lambda n: n * groups)
    return (draw(st.integers(1, 3)), draw(channels), *size), draw(channels), kernel, geometry


def results(layer, tensors, basis, grad_y):
    x, grid, *parameters = tensors
    leaves = [None if t is None else t.detach().requires_grad_() for t in (x, *parameters)]
    y = layer(leaves[0], grid, *leaves[1:], basis)
    y.backward(grad_y)
    return [y.detach(), *(None if leaf is None else leaf.grad for leaf in leaves)]


def assert_near(actual, expected, tolerance, name="result"):
    """The largest error, relative to the largest value."""
    assert actual.shape == expected.shape, name
    if expected.numel():
        error = (actual.detach().cpu().double() - expected.detach().cpu()).abs().max()
        scale = expected.detach().abs().max().item()
        assert error <= tolerance * scale, f"{name} is off by {error:.3g} in {scale:.3g}"


def assert_matches_reference(tensors, basis, grad_y=None, geometry=None):
    """A linear layer or, with a geometry, a convolution."""
    x, _, weight, *_ = tensors
    fast, plain, shape = ops.layer, reference.layer, (*x.shape[:-1], len(weight))
    if geometry:
        fast, plain = (partial(m.convolution, geometry=geometry) for m in (ops, reference))
        shape = len(x), len(weight), *geometry.output_size(x.shape[2:], weight.shape[1:-2])
    if grad_y is None:
        grad_y = torch.randn(shape).to(x)
    actual = results(fast, tensors, basis, grad_y)
    doubles = [None if tensor is None else tensor.cpu().double() for tensor in tensors]
    tf32 = (
        x.dtype == torch.float32 and allows_tf32(bool(geometry)) and library.backend_for(x) is cuda
    )  # it has float16's mantissa
    expected = results(plain, doubles, basis, grad_y.cpu().double())
    for name, found, wanted in zip(NAMES, actual, expected, strict=True):
        if wanted is not None:
            assert found.dtype == x.dtype
            assert_near(found, wanted, TOLERANCE[torch.float16 if tf32 else x.dtype], name)


class KernelCalls(TorchDispatchMode):
    """Records the arguments of each kanext operator that runs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "kanext":
            self.calls.append((func.__name__.split(".")[0], args))
        return func(*args, **(kwargs or {}))

    @property
    def names(self):
        return [name for name, _ in self.calls]
