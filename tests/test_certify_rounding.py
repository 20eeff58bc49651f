"""The allowances of proofs for the products of tensor cores."""

import torch

import kanext
from kanext import certify, ops
from kanext.certify.rounding import Rounding


def test_the_allowance_of_a_gpu_covers_its_corrected_products(cuda_device, tensor_route):
    x = (30 + 30 * torch.rand(300, 1)).to(cuda_device)  # SiLU is the identity here
    grid, base = torch.linspace(-1, 1, 12).to(x), (1 + torch.rand(256, 1)).to(x)
    y = ops.layer(x, grid, x.new_zeros(256, 1, 8), None, base, ops.Basis("bspline", 3))
    exact = x.double() * base.double().T
    error = (y - exact).abs().cpu()

    def compute_allowance(device):
        rounding = Rounding.of(torch.empty(0, device=device), longest_sum=1)
        return rounding.noise(exact.cpu(), 1, x.double().cpu(), "matmul")

    assert (error <= compute_allowance("meta")).all()  # any device but the CPU
    assert (error > compute_allowance("cpu")).any()


@torch.no_grad()
def test_a_factor_whose_rounding_may_overflow_gives_infinite_bounds():
    layer, x = kanext.KANLinear(1, 1), torch.full((1, 1), 3e38)
    layer.base_weight.fill_(1e-20)
    assert certify.output_bounds(layer, x / 4, x / 4)[1].isfinite().all()
    assert certify.output_bounds(layer, x, x)[1].isinf().all()
    layer.base_weight.fill_(3e38)
    assert certify.output_bounds(layer, x * 0, x * 0)[1].isinf().all()
