"""Every public feature on a GPU. Batches are large enough to reach the tensor-core kernels."""

import copy

import pytest
import studies
import torch
import torch.nn.functional as F
from cases import assert_near
from torch import nn

import kanext
from kanext import attacks, certify, defences
from kanext.data import Split
from kanext.training import Trainer

pytestmark = pytest.mark.filterwarnings("error:kanext's .* algorithm is off:RuntimeWarning")


@pytest.fixture
def data(gpu):
    x = torch.rand(1024, 1, 8, 8, device=gpu)
    y = torch.arange(1024, device=gpu) % 4
    x[torch.arange(1024), 0, y] = 1  # the class is the index of a bright row
    return x, y


@pytest.fixture
def model(data):
    x, y = data
    model = nn.Sequential(nn.Flatten(), kanext.KAN([64, 32, 4])).to(x.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert compute_accuracy(model, x, y) > 0.95
    return model


def compute_accuracy(model, x, y):
    return (model(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize(
    "attack",
    [
        attacks.FGSM(0.3),
        attacks.BIM(0.3),
        attacks.PGD(0.3),
        attacks.PGD(2.0, norm="l2"),
        attacks.APGD(0.3, steps=10),
        attacks.APGD(0.3, steps=10, loss="dlr"),
        attacks.Square(0.4, queries=200),
        attacks.CW(steps=50, rounds=2, c=10, lr=0.1),
        certify.CurveSearch(0.3),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_attacks(model, data, attack):
    adversarial = attack(model, *data)
    assert compute_accuracy(model, adversarial, data[1]) < 0.5
    assert torch.equal(adversarial, attack(model, *data))


def test_proofs_and_evaluation(model, data):
    x, y = (tensor[:600] for tensor in data)
    for eps in (0, 0.01):
        low, high = certify.output_bounds(model, x - eps, x + eps)
        outputs = model(x + eps * torch.randn_like(x).clamp(-0.999, 0.999))
        assert ((low <= outputs) & (outputs <= high)).all()
    is_proved = certify.verified(model, x, y, 0.02)
    survives = model(attacks.APGD(0.02, steps=20)(model, x, y)).argmax(1) == y
    assert is_proved.any() and survives[is_proved].all()
    assert 0 < certify.lipschitz(model, x.shape[1:]).model < torch.inf
    assert "certified" in str(kanext.evaluate(model, (x[:32], y[:32]), eps=0.02)).lower()


@pytest.mark.parametrize(
    "defence",
    [
        defences.AdversarialTraining(),
        defences.TRADES(),
        defences.CertifiedTraining(warmup=1),
        defences.NoiseTraining(),
    ],
    ids=lambda defence: type(defence).__name__,
)
def test_defences(data, defence):
    model = nn.Sequential(nn.Flatten(), kanext.KAN([64, 32, 4])).to(data[0].device)
    trainer = Trainer(model, defence=defence, augment=defences.Augment(), batch_size=512, lr=0.01)
    for _ in range(20):
        trainer.epoch(Split(*(tensor.cpu() for tensor in data)))
    assert compute_accuracy(model, *data) > 0.8


def test_smoothing(model, data):
    x, y = (tensor[:8] for tensor in data)
    certificate = defences.Smoothed(model, 0.05).certify(x)
    assert ((certificate.radius > 0) & (certificate.labels == y)).sum() >= 6


def test_fitting_grids_interpretation_and_files(gpu, tmp_path):
    x = torch.rand(1000, 2, device=gpu) * 2 - 1
    y = torch.exp(torch.sin(torch.pi * x[:, 0]) + x[:, 1] ** 2)
    model = kanext.KAN([2, 5, 1]).to(gpu)
    assert kanext.fit(model, x, y, steps=10).loss[-1] < 1e-2
    expected = model(x)
    kanext.refine(model, 10, x)
    kanext.update_grid(model, x)
    assert_near(model(x), expected, 0.05)
    cpu_model = copy.deepcopy(model).cpu()
    for actual, target in zip(
        kanext.importance(model, x).edges, kanext.importance(cpu_model, x.cpu()).edges, strict=True
    ):
        assert_near(actual, target, 1e-3)
    kanext.save(model, tmp_path / "model")
    assert torch.equal(kanext.load(tmp_path / "model").to(gpu)(x), model(x))


@pytest.mark.parametrize("name", kanext.models.NAMES)
def test_the_eight_models_match_the_cpu(gpu, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = kanext.models.create(name, input_shape=(3, 32, 32), num_classes=10).eval()
    x, y = torch.rand(16, 3, 32, 32), torch.arange(16) % 10

    def run_passes(model, x, y):
        logits = model(x)
        gradients = torch.autograd.grad(F.cross_entropy(logits, y), list(model.parameters()))
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    expected = run_passes(copy.deepcopy(model).double(), x.double(), y)
    arguments = model.to(gpu), x.to(gpu), y.to(gpu)
    logits, gradient = run_passes(*arguments)
    assert_near(logits, expected[0], 1e-4)
    assert F.cosine_similarity(gradient.cpu().double(), expected[1], dim=0) > 0.9999
    with torch.autocast("cuda", torch.bfloat16):
        logits, gradient = run_passes(*arguments)
    assert logits.dtype == torch.bfloat16 and gradient.dtype == torch.float32
    assert F.cosine_similarity(gradient.cpu().double(), expected[1], dim=0) > 0.9


@pytest.mark.parametrize("is_autocast", [False, True])
def test_compiling_with_cuda_graphs(gpu, is_autocast):
    model = nn.Sequential(kanext.KANConv2d(3, 16, 3), nn.Flatten(), kanext.KAN([576, 32, 4])).to(
        gpu
    )
    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)

    def run_passes(module, x):
        with torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
            y = module(x)
        gradients = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
        return [tensor.clone() for tensor in (y, *gradients)]

    for _ in range(4):  # warm-up, recording and replays
        x = torch.randn(256, 3, 8, 8, device=gpu)
        torch.testing.assert_close(run_passes(compiled, x), run_passes(model, x))


def test_the_same_seed_gives_the_same_study(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    studies.write_data()
    for output_directory in ("first", "second"):
        assert studies.run(out=output_directory, device='"cuda"') == 0
    first, second = (studies.snapshot(name) for name in ("first", "second"))
    weights = [path for path in first if path.suffix == ".safetensors"]
    assert weights and all(first[path] == second[path] for path in weights)
