"""How far gradient attacks fall short of a one-layer KAN's worst case as its grid gets finer."""

import torch
from torch import nn

import kanext
from kanext.attacks import APGD, PGD
from kanext.data import digits
from kanext.training import Trainer

EPS = 0.05
data = digits()
x, y = data.test.batch(torch.arange(200), torch.device("cpu"))
table = {}
print("grid    PGD   APGD  suite  exact  certified")
for grid_size in (5, 10, 20, 50):
    torch.manual_seed(0)
    layer = kanext.KANLinear(64, 10, grid_size)
    model = nn.Sequential(kanext.models.Normalize((1, 8, 8)), nn.Flatten(), layer)
    trainer = Trainer(model, lr=0.01)
    for _ in range(20):
        trainer.epoch(data.train)

    attacks = PGD(EPS, steps=100), APGD(EPS)
    row = [(model(attack(model, x, y)).argmax(1) == y).double().mean() for attack in attacks]
    report = kanext.evaluate(model, (x, y), EPS)
    exact = (kanext.certify.worst_case(model, x, y, EPS).margin > 0).double().mean()
    table[grid_size] = [*row, report.robust_accuracy[EPS], exact, report.certified_accuracy[EPS]]
    print(f"{grid_size:4}", *(f"{share:6.1%}" for share in table[grid_size]))
