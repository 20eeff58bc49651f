"""A physics-informed KAN solves -Δu = 2π² sin(πx) sin(πy) on [-1, 1]², with u = 0 on the border."""

import math

import torch

import kanext


def exact(points):
    return torch.sin(math.pi * points).prod(1)


def solution(points):
    return model(points)[:, 0] * (1 - points**2).prod(1)  # zero on the border by construction


def laplacian(u, points):
    (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    rows = (torch.autograd.grad(slope.sum(), points, create_graph=True)[0] for slope in slopes.T)
    return sum(row[:, axis] for axis, row in enumerate(rows))


def residual():
    optimizer.zero_grad()
    error = laplacian(solution(inside), inside) + 2 * math.pi**2 * exact(inside.detach())
    loss = error.square().mean()
    loss.backward()
    return loss


torch.manual_seed(0)
# Degree 5, so that the gradient of a second derivative is still smooth.
model = kanext.KAN([2, 8, 1], grid_size=5, spline_order=5, dtype=torch.float64)
inside = (2 * torch.rand(1000, 2, dtype=torch.float64) - 1).requires_grad_()
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=400, line_search_fn="strong_wolfe")
optimizer.step(residual)

test = 2 * torch.rand(10_000, 2, dtype=torch.float64) - 1
error = ((solution(test) - exact(test)).norm() / exact(test).norm()).item()
print(f"relative L2 error: {error:.1e}")
