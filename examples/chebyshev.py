"""A basis of your own: Chebyshev polynomials, in a convolution and a linear layer, under attack."""

import torch
from torch import nn

import kanext
from kanext.data import digits
from kanext.training import Trainer


class Chebyshev:
    def __call__(self, u, size):
        t = torch.tanh(u)  # the polynomials are tame only between -1 and 1
        terms = [torch.ones_like(t), t]
        while len(terms) < size:
            terms.append(2 * t * terms[-1] - terms[-2])
        return torch.stack(terms, -1)


torch.manual_seed(0)
options = {"basis": Chebyshev(), "grid_size": 3, "spline_order": 1}  # 3 + 1 functions
model = nn.Sequential(
    kanext.KANConv2d(1, 4, 3, **options), nn.Flatten(), kanext.KANLinear(144, 10, **options)
)
data, trainer = digits(), Trainer(model, lr=0.01)
for _ in range(8):
    trainer.epoch(data.train)

report = kanext.evaluate(model, data.test, attacks=[kanext.attacks.PGD(0.1)])
print(report)
