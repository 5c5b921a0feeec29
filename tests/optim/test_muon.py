"""Muon against torch's, and against its formula on singular values in float64."""

import copy
from collections import Counter

import pytest
import torch

from pretrain import Trainer, optim
from pretrain.optim import muon, orthogonal
from pretrain.parallel import Group, buffers
from pretrain.parallel.transport import Transport, done
from tests.helpers import DEVICES, ROOT, launch


def network(device="cpu"):
    torch.manual_seed(0)
    sizes = [(12, 40), (40, 12), (12, 40), (40, 3)]
    return torch.nn.Sequential(*(part for size in sizes for part in (torch.nn.Linear(*size), torch.nn.Tanh()))).to(
        device
    )


def loss_fn(model, step):
    x = torch.randn(64, 12, generator=torch.Generator().manual_seed(step)).to(model[0].weight)
    return (model(x) - x[:, :3]).square().mean() * (1 + 9 * (step % 2))


def moved_by(model, **settings):
    before = copy.deepcopy(model.state_dict())
    optimizer = optim.Muon(0.01, matrices=optim.hidden_matrices(model), **settings)
    trainer = Trainer(model, loss_fn, optimizer, precision="fp32", loss_scaler=optim.LossScaler(128))
    for step in range(6):
        trainer.step([step])
    return {name: weight - before[name] for name, weight in model.state_dict().items()}


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_torchs_muon_on_the_matrices_and_adamw_on_the_rest(device):
    theirs = network(device)
    matrices = [theirs[number].weight for number in (0, 2, 4)]
    rest = [{"params": [p], "weight_decay": 2.0 * (p.ndim > 1)} for p in set(theirs.parameters()) - set(matrices)]
    both = (
        torch.optim.Muon(matrices, 0.01, 2.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, eps=1e-6),
    )
    for step in range(6):
        theirs.zero_grad()
        loss_fn(theirs, step).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for each in both:
            each.step()
    start = network(device).state_dict()
    for name, ours in moved_by(network(device), update_size=0.2, weight_decay=2.0).items():
        expected = theirs.state_dict()[name] - start[name]
        assert (ours - expected).norm() < 0.1 * expected.norm(), name  # torch's iteration is in bf16


def five_rounds(values):
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return values


def two_poles(values):
    return values * (1.05 + 0.0075 / (values**2 + 1.4e-5) + 0.125 / (values**2 + 0.0057))


def test_both_methods_treat_singular_values_alike():
    values = torch.logspace(-5, 0, 2000, dtype=torch.float64)
    for method, formula in {orthogonal.newton_schulz: five_rounds, orthogonal.rational: two_poles}.items():
        matrices = torch.stack([values, (1 - values**2).sqrt()], 1).diag_embed()
        torch.testing.assert_close(found := method(matrices)[:, 0, 0], formula(values))
        assert found[values > 0.002].min() > 0.68 and found.max() < 1.21
        assert 480 < found[0] / values[0] < 560


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("rational", [False, True])
def test_the_formula(rational, kernels, monkeypatch):
    monkeypatch.setenv("PRETRAIN_KERNELS", kernels)
    start, theirs = network().state_dict(), network().double()
    weights = {f"{number}.weight": theirs[number].weight for number in (0, 2, 4)}
    momenta, decays = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0.5) | {"2.weight": 3.0}
    rest = torch.optim.AdamW(set(theirs.parameters()) - set(weights.values()), 0.01, eps=1e-6, weight_decay=0)
    for step in range(6):
        theirs.zero_grad()
        loss_fn(theirs, step).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        rest.step()
        for name, weight in weights.items():
            momenta[name] = 0.9 * momenta[name] + weight.grad
            left, values, right = torch.linalg.svd(weight.grad + 0.9 * momenta[name], full_matrices=False)
            values = (two_poles if rational else five_rounds)(values / values.norm())
            weight.data -= 0.01 * (decays[name] * weight.data + 0.3 * 40**0.5 * left * values @ right)
    overrides = {"2.weight": {"weight_decay": 3.0}, "6.weight": {"weight_decay": 0.0}}
    for name, ours in moved_by(
        network(), momentum=0.9, weight_decay=0.5, overrides=overrides, rational=rational
    ).items():
        expected = theirs.state_dict()[name].float() - start[name]
        torch.testing.assert_close(ours, expected, atol=1e-4 if rational else 3e-5, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 64, 1000])
def test_a_ranks_share_of_base_falls_with_their_number(ranks):
    shapes, shares = ([(768, 768)] * 4 + [(3072, 768), (768, 3072)]) * 12, Counter()
    costs = [orthogonal.newton_schulz_flops(*shape) for shape in shapes]
    for owner, cost in zip(muon.owners(shapes, ranks), costs, strict=True):
        shares[owner] += cost
    assert shares.keys() <= set(range(ranks)) and max(shares.values()) <= sum(costs) / ranks + max(costs)


@pytest.mark.gpu
@pytest.mark.parametrize(("others_have_bf16", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_updates_travel_in_bf16_only_if_every_gpu_makes_them_so(simulated, others_have_bf16, expected):
    class Pair(Group, Transport):
        def _connect(self, device):
            return self

        def gather(self, value):
            return [value, value and others_have_bf16] if isinstance(value, bool) else [value]

        def all_reduce(self, tensor):
            sent.append(tensor.dtype)
            return done

    sent, group, model = [], Pair(size=2), network("cuda")
    optimizer = optim.Muon(matrices=optim.hidden_matrices(model))
    Trainer(model, loss_fn, optimizer, precision="fp32", group=group).step([0])
    assert sent[-1] == expected


def test_embeddings_classifiers_and_frozen_weights_are_not_hidden_matrices():
    layers = {name: torch.nn.Linear(16, 2 if name == "classes" else 16) for name in ("out", "mix", "classes", "frozen")}
    model = torch.nn.ModuleDict(layers | {"words": torch.nn.Embedding(16, 16)})
    model["out"].weight = model["words"].weight
    model["frozen"].requires_grad_(False)
    assert optim.hidden_matrices(model) == {"mix.weight"}
    with pytest.raises(ValueError, match=r"frozen\.weight, mix\.bias"):
        Trainer(model, loss_fn, optim.Muon(matrices=frozenset({"mix.bias", "frozen.weight"})))


def test_ranks_and_sharding_only_split_the_work():
    assert "the same" in launch("-m", "tests.optim.test_muon", ranks=3, cwd=ROOT)


if __name__ == "__main__":
    from pretrain.parallel import connect
    from tests.trainer import scenarios

    group, names = connect(), optim.hidden_matrices(scenarios.bert_trainer(Group()).model)
    for buffers.BUCKET_ELEMENTS in (2000, 30_000, 1 << 20):  # parts that cut through matrices, and buckets with few
        for zero in (False, True):
            for rational in (False, True):
                # Both methods magnify the rounding of a gradient's smallest singular values. `rational`'s
                # kernel also rounds to 16-bit integers.
                optimizer = optim.Muon(3e-3, matrices=names, epsilon=1e-4, rational=rational)
                scenarios.ranks_only_split_the_work(group, optimizer, 5e-3 if rational else 1e-3, zero=zero)
    group.on_root(lambda: print("the same"))
    group.close()
