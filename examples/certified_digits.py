"""Attacked and certified accuracy of a small KAN and an MLP, both trained normally."""

import time

import torch

import kanext
from kanext.data import digits
from kanext.training import Trainer

data = digits()
x, y = data.test.batch(torch.arange(200), torch.device("cpu"))
table = {}
print("model   eps    PGD  attacked  certified  seconds")
for name in ("kan", "mlp"):
    torch.manual_seed(0)
    model = kanext.models.create(name, input_shape=(1, 8, 8), num_classes=10, widths=[32])
    trainer = Trainer(model, lr=0.005)
    for _ in range(20):
        trainer.epoch(data.train)

    report = kanext.evaluate(model, (x, y), [0.01, 0.03, 0.05, 0.1, 0.15])
    for eps, attacked in report.robust_accuracy.items():
        pgd = (model(kanext.attacks.PGD(eps, steps=50)(model, x, y)).argmax(1) == y).double().mean()
        start = time.perf_counter()
        certified = kanext.certify.verified(model, x, y, eps).double().mean()
        seconds = time.perf_counter() - start
        table[name, eps] = pgd, attacked, certified
        print(f"{name:5} {eps:5} {pgd:6.1%} {attacked:9.1%} {certified:10.1%} {seconds:8.2f}")
