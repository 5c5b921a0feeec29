"""The optimizers against torch's AdamW, and against their formulas written out in float64."""

import copy
import math

import pytest
import torch

from pretrain import Trainer, kernels, optim
from pretrain.optim.state import squared_norms


@pytest.fixture(params=["kernels", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(kernels, "load", lambda: None)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(7, 33), torch.nn.LayerNorm(33), torch.nn.Linear(33, 3))
    return layers.to("cuda" if request.param == "cuda" else "cpu")


def loss_fn(model, step):
    weight = model[0].weight
    x = torch.randn(9, 7, generator=torch.Generator().manual_seed(step)).to(weight)
    return (model(x) - x[:, :3]).square().mean() * (1 + 4 * (step % 2))


def train(model, optimizer, steps=8):
    trainer = Trainer(model, loss_fn, optimizer, precision="fp32", loss_scaler=optim.LossScaler(128))
    return [trainer.step([step]) for step in range(steps)]


def test_adam_is_torch_adamw_with_clipping_and_no_decay_on_vectors(model):
    theirs = copy.deepcopy(model)
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim > 1)} for p in theirs.parameters()]
    adamw, norms = torch.optim.AdamW(groups, lr=0.02, betas=(0.8, 0.95), eps=1e-4), []
    for step in range(8):
        adamw.zero_grad()
        loss_fn(theirs, step).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 4.0).item())
        adamw.step()
    results = train(model, optim.Adam(0.02, betas=(0.8, 0.95), epsilon=1e-4, weight_decay=0.3, max_grad_norm=4.0))
    assert min(norms) < 4 < max(norms)
    assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.Lamb(0.02, weight_decay=0.1),
        optim.Lamb(0.02, weight_decay=0.1, bias_correction=False, ratio_bounds=(0.1, 0.5), max_grad_norm=None),
        optim.Adam(0.02, weight_decay=0.5, epsilon=1e-3, decay_after_update=True),
        optim.Adam(0.002, bias_correction=False, overrides={"0.bias": {"weight_decay": 2.0}}),
        optim.SGD(0.02),
    ],
)
def test_formulas(model, optimizer):
    theirs = copy.deepcopy(model).double()
    means, squares = ({name: 0 for name, _ in theirs.named_parameters()} for _ in range(2))
    for t in range(1, 9):
        theirs.zero_grad()
        loss_fn(theirs, t - 1).backward()
        norm = torch.cat([p.grad.flatten() for p in theirs.parameters()]).norm().item()
        for name, parameter in theirs.named_parameters():
            w, g, rate = parameter.data, parameter.grad, optimizer.learning_rate
            g = g * min(1, (optimizer.max_grad_norm or math.inf) / norm)
            if isinstance(optimizer, optim.SGD):
                w -= rate * g
                continue
            decay = optimizer.overrides.get(name, {}).get("weight_decay", optimizer.weight_decay * (w.ndim > 1))
            m = means[name] = 0.9 * means[name] + 0.1 * g
            v = squares[name] = 0.999 * squares[name] + 0.001 * g * g
            a, b = (1 - 0.9**t, 1 - 0.999**t) if optimizer.bias_correction else (1, 1)
            d = m / a / ((v / b).sqrt() + optimizer.epsilon) + decay * w
            if isinstance(optimizer, optim.Lamb):
                w -= rate * d * ((w.norm() / d.norm()).clamp(*optimizer.ratio_bounds) if w.any() else 1)
            elif optimizer.decay_after_update:
                w.copy_((w - rate * b**0.5 / a * m / (v.sqrt() + optimizer.epsilon)) * (1 - rate * decay))
            else:
                w -= rate * d
    train(model, optimizer)
    torch.testing.assert_close(model.state_dict(), theirs.float().state_dict(), atol=1e-5, rtol=0)


def test_stable_adamw_slows_a_tensor_whose_gradient_outgrows_its_second_moment(model):
    def spiking(model, step):
        return loss_fn(model, step) * (30 if step == 5 else 1)

    theirs, slowdowns = copy.deepcopy(model).double(), []
    means, squares = ({name: 0 for name, _ in theirs.named_parameters()} for _ in range(2))
    for t in range(1, 9):
        theirs.zero_grad()
        spiking(theirs, t - 1).backward()
        for name, parameter in theirs.named_parameters():
            # Wortsman et al.'s algorithm 2, whose bias correction is in the betas.
            w, g, (a, b) = parameter.data, parameter.grad, (x * (1 - x ** (t - 1)) / (1 - x**t) for x in (0.9, 0.98))
            m = means[name] = a * means[name] + (1 - a) * g
            v = squares[name] = b * squares[name] + (1 - b) * g * g
            slowdowns.append(max(1.0, (g * g / v.clamp(min=1e-12)).mean().sqrt().item()))
            w -= 0.002 / slowdowns[-1] * (m / (v.sqrt() + 1e-6) + 0.1 * (w.ndim > 1) * w)
    optimizer = optim.StableAdamW(0.002, betas=(0.9, 0.98), weight_decay=0.1, max_grad_norm=None)
    trainer = Trainer(model, spiking, optimizer, precision="fp32", loss_scaler=optim.LossScaler(128))
    for step in range(8):
        trainer.step([step])
    assert min(slowdowns) == 1 and max(slowdowns) > 2
    torch.testing.assert_close(model.state_dict(), theirs.float().state_dict(), atol=1e-6, rtol=0)


def test_the_norm_of_millions_of_elements_keeps_its_digits():
    values = torch.rand(20_000_003, generator=torch.Generator().manual_seed(0))
    assert squared_norms([values]).item() == pytest.approx(values.double().square().sum().item(), rel=1e-7)


def test_an_override_for_no_parameter_is_refused(model):
    with pytest.raises(ValueError, match=r"9\.weight"):
        train(model, optim.Adam(overrides={"9.weight": {"epsilon": 1.0}}))
