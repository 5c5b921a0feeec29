"""Modules as programs really write them, which the trainer must train without changing them."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from pretrain.compat import amp, checkpoint, optim, ort_trainer
from tests.compat.programs import (
    DEVICE,
    Regression,
    assert_same,
    experimental,
    legacy,
    legacy_regression,
    losses,
    needs_runtime,
    regression,
    squared_error,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")
DESCRIPTION = {"inputs": [("input", [2, 4]), ("label", [2])], "outputs": [("loss", [], True), ("scores", [2, 10])]}
PLAIN = [2.4861, 2.2631, 2.0638]


class Linear(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 10)

    def loss(self, scores, label):
        return entropy(scores, label) + self.weight.pow(2).sum()


def entropy(scores, label):
    return F.cross_entropy(scores, label)


def batch():
    return torch.ones(2, 4, device=DEVICE), torch.tensor([0, 1], device=DEVICE)


def sgd(model, loss_fn=entropy, **options):
    return experimental(model, DESCRIPTION, optim.SGDConfig(lr=0.1), loss_fn, **options)


def three_losses(trainer):
    return pytest.approx([trainer.train_step(*batch())[0].item() for _ in range(3)], abs=1e-4)


# Each of these changes a model, and returns the loss function unless that is the plain one.
def closure(m):
    return lambda scores, label: entropy(scores, label) + m.weight.pow(2).sum()


def bound_method(m):
    return m.loss


def list_of_parameters(m):
    parameters = list(m.parameters())
    return lambda scores, label: entropy(scores, label) + sum(each.pow(2).sum() for each in parameters)


def wrapped_forward(m):
    forward = m.forward
    m.forward = lambda input: forward(input)


def weight_norm(m):
    nn.utils.weight_norm(m)


def parametrized(m):
    parametrizations.weight_norm(m)


def pruned(m):
    prune.l1_unstructured(m, "weight", 0.5)


def lock_and_generator(m):
    m.lock, m.lines = threading.Lock(), (line for line in "")


def doubles_its_input(m):
    forward = m.forward
    m.forward = lambda input: forward(input.mul_(2))


def shifts_its_label(m):
    return lambda scores, label: entropy(scores, label.add_(1))


def hook_that_keeps_an_output(m):
    kept = {}
    m.register_forward_hook(lambda module, inputs, output: kept.update(output=output))
    return lambda scores, label: entropy(scores, label) + kept["output"].pow(2).mean()


def hook_that_reads_a_weight(m):
    m.register_forward_hook(lambda module, inputs, output: output + m.bias)


def gradient_hook(m):
    m.weight.register_hook(torch.zeros_like)


@pytest.mark.parametrize("api", ["experimental", "legacy"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (closure, [5.8020, 4.3148, 3.3912]),
        (bound_method, [5.8020, 4.3148, 3.3912]),
        (list_of_parameters, [6.5254, 4.7546, 3.6672]),
        (wrapped_forward, PLAIN),
        (weight_norm, [2.4861, 2.2650, 2.0720]),
        (parametrized, [2.4861, 2.2650, 2.0720]),
        (pruned, [2.4811, 2.3444, 2.2160]),
        (lock_and_generator, PLAIN),
        (doubles_its_input, [2.8845, 2.0258, 1.5059]),
        (shifts_its_label, [2.2802, 2.0737, 1.8925]),
        (hook_that_keeps_an_output, [3.0768, 2.6898, 2.4090]),
        (hook_that_reads_a_weight, [2.5950, 2.2211, 1.9098]),
        (gradient_hook, PLAIN),
    ],
)
@pytest.mark.filterwarnings("error:the loss depends")
def test_the_losses_of_the_real_orttrainer(change, expected, api):
    """As onnxruntime-training 1.15.1 gives them on a CPU, with `session.disable_prepacking`."""
    loss_fn = change(model := Linear()) or entropy
    before, weight, inputs = copy.deepcopy(model.state_dict()), model.weight.clone(), batch()
    if api == "legacy":
        trainer = legacy(model, DESCRIPTION, "SGDOptimizer", loss_fn, get_lr_this_step=lambda step: 0.1)
    else:
        trainer = sgd(model, loss_fn)
    assert trainer.eval_step(*inputs)[0].item() == pytest.approx(expected[0], abs=1e-4)
    assert [trainer.train_step(*inputs)[0].item() for _ in range(3)] == pytest.approx(expected, abs=1e-4)
    assert_same([*inputs, model.state_dict(), model.weight], [*batch(), before, weight])
    assert all(parameter.grad is None for parameter in model.parameters())


@needs_runtime
@pytest.mark.parametrize("change", [list_of_parameters, weight_norm, doubles_its_input])
def test_an_export_has_the_trained_weights_and_the_first_batch(change, tmp_path):
    import onnxruntime

    loss_fn = change(model := Linear()) or entropy
    trainer, (x, y) = sgd(model, loss_fn, debug={"check_model_export": True}), batch()
    trainer.train_step(x, y)
    trainer.save_as_onnx(tmp_path / "model.onnx")
    feed = {"input": x.numpy(force=True), "label": y.numpy(force=True)}
    loss, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    assert loss == pytest.approx(trainer.eval_step(x, y)[0].item())


def test_two_trainers_and_the_program_share_a_module_without_meeting():
    loss_fn = closure(model := Linear())
    model.weight.register_hook(lambda gradient: 2 * gradient)
    own_loss = model(torch.ones(4)).sum()  # its graph is alive while the trainers run
    first, second = sgd(model, loss_fn), sgd(model, loss_fn, utils={"frozen_weights": ["bias"]})
    found = [[trainer.train_step(*batch())[0].item() for trainer in (first, second)]]
    own_loss.backward()
    assert model.weight.grad.unique().tolist() == [2.0]
    assert model.bias.requires_grad

    nn.init.zeros_(model.weight)
    model.half().requires_grad_(False).bias = None
    model.register_forward_hook(lambda *_: 1 / 0)
    found += [[trainer.train_step(*batch())[0].item() for trainer in (first, second)] for _ in range(2)]
    assert [pair[0] for pair in found] == pytest.approx([5.8020, 4.3148, 3.3912], abs=1e-4)
    alone = Linear()
    assert [pair[1] for pair in found] == three_losses(sgd(alone, closure(alone), utils={"frozen_weights": ["bias"]}))
    assert (model.weight.dtype, model.weight.any().item(), model.bias) == (torch.float16, False, None)


def test_a_failed_step_gives_the_module_back():
    model, faults = Linear().eval(), [KeyboardInterrupt]

    def loss_fn(scores, label):
        if trainer._train_step_info.optimization_step == 1 and faults:
            raise faults.pop()
        return entropy(scores, label)

    trainer = sgd(model, loss_fn)
    trainer.train_step(*batch())
    with pytest.raises(KeyboardInterrupt):
        trainer.train_step(*batch())
    assert_same(model.state_dict(), Linear().state_dict())
    assert not model.training
    assert trainer.train_step(*batch())[0].item() == pytest.approx(PLAIN[1], abs=1e-4)


class Stateful(Linear):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("start", self.weight.clone())
        self.total = torch.zeros(())

    def forward(self, input):
        self.calls = self.calls + 1
        self.total += 1
        self.weight.data = self.weight.data.clamp(-1, 1)
        self.norm(input)
        return super().forward(input)


def test_what_forward_changes_belongs_to_the_trainer():
    trainer = sgd(model := Stateful())
    assert three_losses(trainer) == PLAIN
    assert_same([model.state_dict(), model.total], [Stateful().state_dict(), torch.zeros(())])
    state = trainer.state_dict(pytorch_format=True)
    assert (state["calls"], state["norm.num_batches_tracked"]) == (3, 3)
    assert state["norm.running_mean"].tolist() == pytest.approx([1 - 0.9**3] * 4)
    assert_same(state["start"], Linear().weight.detach())
    assert "start" not in trainer._session.network.trainable


def test_a_scripted_child_trains_and_keeps_its_mode():
    torch.manual_seed(0)
    model = nn.Sequential(torch.jit.script(nn.Linear(4, 10))).eval()
    assert three_losses(sgd(model)) == PLAIN
    assert not model[0].training


def test_an_output_that_is_a_weight_keeps_its_value():
    model = Linear()
    model.forward = lambda input, label: (entropy(F.linear(input, model.weight, model.bias), label), model.bias)
    trainer = sgd(model, None)
    outputs = [trainer.eval_step(*batch())[1], trainer.train_step(*batch())[1]]
    trainer.train_step(*batch())
    assert_same([output.cpu() for output in outputs], [Linear().bias.detach()] * 2)
    assert not torch.equal(trainer.eval_step(*batch())[1], outputs[0])


@pytest.mark.parametrize("fault", ["no parameter", "computed before"])
def test_a_tensor_that_cannot_learn_is_named_once(fault):
    model = Linear().to(DEVICE)
    extra = model.weight.t() if fault == "computed before" else torch.ones(3, requires_grad=True, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        three_losses(sgd(model, lambda scores, label: entropy(scores, label) + extra.sum()))
    assert [fault in str(warning.message) for warning in caught] == [True]


def test_the_first_step_may_be_in_inference_mode():
    trainer = sgd(Linear())
    with torch.inference_mode():
        trainer.eval_step(*batch())
    assert three_losses(trainer) == PLAIN


@pytest.mark.parametrize("how", ["requires_grad", "option", pytest.param("graph", marks=needs_runtime)])
def test_a_frozen_model_is_loaded_and_evaluated(how, tmp_path):
    trained = experimental(Linear(), DESCRIPTION, optim.AdamConfig(lr=0.1), entropy)
    trained.train_step(*batch())
    trained.save_checkpoint(tmp_path / "trained")
    model, loss_fn = (trained._onnx_model, None) if how == "graph" else (Linear(), entropy)
    options = {"utils": {"frozen_weights": ["weight", "bias"]}}
    if how == "requires_grad":
        model, options = model.requires_grad_(False), {}
    frozen = experimental(model, DESCRIPTION, optim.AdamConfig(), loss_fn, **options)
    if how != "graph":
        assert frozen.eval_step(*batch())[0].item() == pytest.approx(PLAIN[0], abs=1e-4)
    frozen.load_checkpoint(tmp_path / "trained", strict=False)
    torch.testing.assert_close(frozen.eval_step(*batch()), trained.eval_step(*batch()), check_device=False)
    assert frozen.state_dict()["optimizer"] == {}
    with pytest.raises(ValueError, match="no trainable parameter"):
        frozen.train_step(*batch())


@pytest.mark.parametrize("postprocess", [None, pytest.param(lambda graph: graph, marks=needs_runtime)])
def test_weights_for_a_module_list_every_tied_name(postprocess, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    trainer = sgd(model, _internal_use={"extra_postprocess": postprocess})
    trainer.train_step(*batch())
    trainer.save_checkpoint(tmp_path / "file", include_optimizer_states=False)
    weights = trainer.state_dict(pytorch_format=True)
    assert weights.keys() == model.state_dict().keys()
    assert_same(checkpoint.aggregate_checkpoints([tmp_path / "file"]), weights)
    assert_same(checkpoint.experimental_state_dict(trainer, include_optimizer_state=False), weights)
    assert "1.weight" not in trainer.state_dict()["model"]["full_precision"]
    with pytest.warns(UserWarning, match="Missing key: optimizer"):
        trainer.load_checkpoint(tmp_path / "file")


@needs_runtime
def test_the_legacy_trainers_attributes():
    trainer = legacy(model := Regression(), Regression.DESCRIPTION, "SGDOptimizer", squared_error, _opset_version=15)
    assert (trainer.torch_model_, trainer.onnx_model_, trainer.device_) == (model, None, DEVICE)
    assert (trainer.loss_fn_, trainer.opset_version_, trainer.frozen_weights_) == (squared_error, 15, [])
    losses(trainer, [0], torch.tensor([0.1]))
    assert trainer.onnx_model_.opset_import[0].version == 15
    graph = legacy(trainer.onnx_model_, Regression.DESCRIPTION)
    assert graph.torch_model_ is None
    assert {weight.name for weight in graph.onnx_model_.graph.initializer} == model.state_dict().keys()
    outputs = (each.eval_step(*Regression.batch(1)) for each in (graph, trainer))
    torch.testing.assert_close(*outputs, check_device=False)  # a CPU build of ONNX Runtime keeps a graph there


def test_legacy_evaluation_takes_the_arguments_of_a_training_step():
    trainer, inputs, one = legacy_regression(use_mixed_precision=True), Regression.batch(0), torch.ones(1)
    expected = trainer.eval_step(*inputs)
    trainer.eval()
    for found in (trainer.eval_step(*inputs, one), trainer([*inputs, one, one]), trainer(*inputs, Learning_Rate=one)):
        assert_same(found, expected)
    with pytest.raises(AssertionError, match="5 arguments"):
        trainer.eval_step(*inputs, one, one, one)


def test_a_scaler_or_window_that_the_program_replaces_is_used():
    new = regression(optim.SGDConfig(), mixed_precision={"enabled": True})
    old = legacy_regression(use_mixed_precision=True, loss_scaler=ort_trainer.LossScaler("scale", True))
    losses(new, [0]), losses(old, [0], 0.1)
    new.options.mixed_precision.loss_scaler = amp.DynamicLossScaler(loss_scale=2.0**40)
    old.loss_scaler_, old.gradient_accumulation_steps = ort_trainer.LossScaler("scale", True, 2.0**40), 3
    losses(new, [0]), losses(old, [0, 0], 0.1)
    assert new.options.mixed_precision.loss_scaler.loss_scale == old.loss_scaler_.loss_scale_ == 2.0**39
