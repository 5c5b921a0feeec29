"""ONNX models in, and ONNX graphs out."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

from pretrain.compat import optim, ort_trainer
from pretrain.errors import UserError
from tests.compat.programs import (
    BERT_DESCRIPTION,
    LanguageModel,
    Regression,
    assert_same,
    bert_batch,
    experimental,
    legacy,
    losses,
    needs_runtime,
    next_word_loss,
    no_decay_for_norms,
    regression,
    squared_error,
    toy_bert,
    window,
)

onnx = pytest.importorskip("onnx")
AFTER = optim.AdamConfig.DecayMode.AFTER_WEIGHT_UPDATE


def run_graph(path, **inputs):
    import onnxruntime

    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    results = session.run(None, {name: np.asarray(value, np.float32) for name, value in inputs.items()})
    return dict(zip(names, map(torch.tensor, results), strict=True))


def small_graph():
    """Two layers and a squared error, with a slash in a name, as a converter from TensorFlow leaves."""
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 12]>
        small (float[batch, 6] x, float[batch, 2] y) => (float loss, float[batch, 2] prediction) {
            sum = Gemm(x, a, bias) hidden = Tanh(sum) prediction = MatMul(hidden, b)
            error = Sub(prediction, y) square = Mul(error, error) loss = ReduceMean<keepdims = 0>(square)
        }""")
    model.graph.node[0].input[2] = "a/bias"
    for name, shape in {"a": (6, 4), "a/bias": (4,), "b": (4, 2)}.items():
        values = np.sin(np.arange(np.prod(shape)) + len(name)).reshape(shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


@needs_runtime
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (optim.SGDConfig(lr=0.1), [0.778913, 0.812273, 1.52768]),
        (optim.AdamConfig(lr=0.1, lambda_coef=0.1, epsilon=0.01), [0.84117, 0.824064, 1.780207]),
        (
            optim.AdamConfig(lr=0.1, lambda_coef=0.1, epsilon=0.01, weight_decay_mode=AFTER),
            [0.830369, 0.77853, 1.654341],
        ),
        (
            optim.AdamConfig([{"params": ["b"], "alpha": 0.5}], lr=0.1, do_bias_correction=False),
            [1.335883, 1.587843, 3.439807],
        ),
    ],
)
def test_the_losses_of_the_real_orttrainer(config, expected):
    """Calls 3, 5 and 8 in onnxruntime-training 1.15.1, on the CPU, where it has no LAMB and no accumulation."""
    options = {"lr_scheduler": optim.LinearWarmupLRScheduler(10, 0.2), "utils": {"grad_norm_clip": False}}
    found = losses(experimental(small_graph(), Regression.DESCRIPTION, config, **options), range(8))
    assert [found[2], found[4], found[7]] == pytest.approx(expected, rel=5e-5)


@needs_runtime
def test_a_graph_trains_as_the_module_that_it_came_from(tmp_path):
    module = regression(optim.LambConfig(lr=0.05), utils={"frozen_weights": ["first.bias"]})
    module.eval_step(*Regression.batch(0))
    module.save_as_onnx(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    before, options = model.SerializeToString(), {"utils": {"frozen_weights": ["first.bias", "shift"]}}
    graph = experimental(model, Regression.DESCRIPTION, optim.LambConfig(lr=0.05), **options)
    assert losses(graph, range(6)) == pytest.approx(losses(module, range(6)), rel=1e-5)
    torch.testing.assert_close(graph.state_dict(True), module.state_dict(True))
    assert model.SerializeToString() == before

    x, y = Regression.batch(0, size=7)
    for trainer in (module, graph):
        trainer.save_as_onnx(tmp_path / "trained.onnx")
        found = run_graph(tmp_path / "trained.onnx", x=x, y=y)
        torch.testing.assert_close(list(found.values()), trainer.eval_step(x, y), check_device=False)
    graph._train_step_info.fetches = ["prediction"]
    torch.testing.assert_close(graph.eval_step(x).cpu(), found["prediction"])
    graph._train_step_info.fetches = ["loss"]
    with pytest.raises(RuntimeError, match="without the input y"):
        graph.eval_step(x)


@needs_runtime
def test_a_bert_graph_has_dropout_in_training_only():
    module, model = toy_bert()
    trainers = [experimental(each, BERT_DESCRIPTION, optim.SGDConfig(lr=0.0)) for each in (model, module)]
    batch = bert_batch(1, size=3, length=5)
    evaluated = [trainer.eval_step(*batch) for trainer in trainers]
    torch.testing.assert_close(*evaluated, check_device=False)
    assert len({evaluated[0][0].item(), *(trainers[0].train_step(*batch)[0].item() for _ in range(2))}) == 3


@needs_runtime
def test_a_graphs_state_is_whole_before_any_step_and_survives_a_file(tmp_path):
    def make():
        return legacy(toy_bert()[1], BERT_DESCRIPTION, "LambOptimizer", attributes=no_decay_for_norms)

    first, second = make(), make()
    state = first.state_dict()
    state["bert.encoder.layer.0.attention.output.LayerNorm.weight"] += 1
    first.load_state_dict(state)
    ort_trainer.save_checkpoint(first, tmp_path, "toy")
    ort_trainer.load_checkpoint(second, tmp_path, "toy")
    assert_same(second.state_dict(), state)
    assert first.eval_step(*bert_batch(0), fetches=["loss"]) != make().eval_step(*bert_batch(0), fetches=["loss"])


@needs_runtime
def test_a_slash_in_a_weights_name_survives_hdf5(tmp_path):
    first, second = (experimental(small_graph(), Regression.DESCRIPTION, optim.AdamConfig()) for _ in range(2))
    losses(first, range(2))
    first.save_checkpoint(tmp_path / "run.ortcp")
    second.load_checkpoint(tmp_path / "run.ortcp")
    assert_same(second.state_dict(), first.state_dict())


@needs_runtime
def test_faults_in_a_graph_or_its_description():
    with pytest.raises(AssertionError, match="loss_fn"):
        experimental(small_graph(), Regression.DESCRIPTION, optim.SGDConfig(), squared_error)
    for change, name in (({"inputs": [("x", [])]}, "input y"), ({"outputs": [("cost", [], True)]}, "output cost")):
        with pytest.raises(RuntimeError, match=name):
            experimental(small_graph(), Regression.DESCRIPTION | change, optim.SGDConfig())
    (model := small_graph()).graph.node[1].op_type = "Softplus"
    with pytest.raises(UserError, match="Softplus"):
        experimental(model, Regression.DESCRIPTION, optim.SGDConfig())


@needs_runtime
def test_a_postprocessed_module_trains_as_the_changed_graph():
    def sigmoid_for_tanh(model):
        next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
        return model

    trainer = regression(optim.SGDConfig(lr=0.1), _internal_use={"extra_postprocess": sigmoid_for_tanh})
    model, (x, y) = Regression(), Regression.batch(0)
    first, second = losses(trainer, [0, 0])
    assert (
        second < first == pytest.approx(squared_error(model.second(model.first(x + model.shift).sigmoid()), y).item())
    )
    assert_same(trainer.state_dict(True)["shift"], model.shift)


@needs_runtime
@pytest.mark.parametrize(
    "config",
    [
        optim.SGDConfig(lr=0.1),
        optim.AdamConfig(lr=0.1, lambda_coef=0.1, epsilon=0.01, max_norm_clip=0.5),
        optim.AdamConfig(lr=0.1, lambda_coef=0.1, epsilon=0.01, weight_decay_mode=AFTER),
        optim.LambConfig(lr=0.1, lambda_coef=0.1, epsilon=1e-3, ratio_max=0.3),
    ],
)
def test_the_dumped_training_graph_takes_the_trainers_step(tmp_path, config):
    stages = ["after_graph_transforms", "with_gradient_graph", "with_training_graph"]
    paths = {f"model_{stage}_path": str(tmp_path / stage) for stage in [*stages, f"{stages[2]}_after_optimization"]}
    trainer, (x, y) = regression(config, debug={"graph_save_paths": paths}), Regression.batch(0)
    loss, _ = trainer.train_step(x, y)
    forward, gradient, *whole = paths.values()
    assert run_graph(forward, x=x, y=y)["loss"].item() == pytest.approx(loss.item())
    squared_error((model := Regression())(x), y).backward()
    inputs = {"x": x, "y": y, "pretrain.loss_scale": 4}
    torch.testing.assert_close(run_graph(gradient, **inputs)["first.weight_grad"], 4 * model.first.weight.grad)
    assert any(config.name in node.op_type for node in onnx.load(whole[0], "protobuf").graph.node)
    for path in whole:
        results = run_graph(path, Learning_Rate=0.1, **inputs)
        for name, _ in model.named_parameters():
            torch.testing.assert_close(results[f"{name}_new"], trainer.state_dict(True)[name])


@needs_runtime
def test_a_transformer_exports_with_all_its_dropout(tmp_path):
    model, columns = LanguageModel(50, 16), torch.randint(50, (40, 20))
    paths = {"model_with_training_graph_after_optimization_path": str(tmp_path / "step.onnx")}
    debug = {"check_model_export": True, "graph_save_paths": paths}
    trainer = experimental(model, model.description, optim.AdamConfig(), next_word_loss, debug=debug)
    trainer.train_step(*window(columns, 0))
    trainer.save_as_onnx(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [len(node.input) for node in graph.node if node.op_type == "Dropout"] == [3] * 9
    assert {weight.name for weight in graph.initializer} == model.state_dict().keys()
    onnx.checker.check_model(tmp_path / "step.onnx")


class Untraceable(nn.Linear):
    def forward(self, x):
        return super().forward(x) + float(torch.onnx.is_in_onnx_export())


def test_a_module_needs_no_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    trainer = regression(optim.AdamConfig(), debug={"check_model_export": True})
    losses(trainer, [0])
    trainer.save_as_onnx(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    with pytest.warns(UserWarning, match="does not exist"):
        trainer.save_as_onnx(tmp_path / "absent" / "model.onnx")
    debug = {"check_model_export": True}
    with pytest.raises(AssertionError, match="check_model_export"):
        losses(
            experimental(Untraceable(6, 2), Regression.DESCRIPTION, optim.SGDConfig(), squared_error, debug=debug), [0]
        )
    debug = {"graph_save_paths": {"model_with_gradient_graph_path": str(tmp_path / "gradient.onnx")}}
    with pytest.raises(UserError, match="onnxruntime-training"):
        losses(regression(optim.SGDConfig(), debug=debug), [0])


class Triangles(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x.tril(-1) + 2 * x.triu(1) + (x > 0).tril()


@needs_runtime
@pytest.mark.parametrize("opset", [12, 13])
@pytest.mark.parametrize("kind", ["bert", "causal", "triangles"])
def test_todays_attention_exports_at_old_opsets(kind, opset):
    torch.manual_seed(0)
    if kind == "bert":
        from transformers import BertForPreTraining

        model, loss_fn, batch = BertForPreTraining(copy.deepcopy(toy_bert()[0].config)), None, bert_batch(0)
        model.set_attn_implementation("sdpa")
        inputs = [(name.replace("masked_lm_", ""), shape) for name, shape in BERT_DESCRIPTION["inputs"]]
        description = BERT_DESCRIPTION | {"inputs": inputs}
    elif kind == "causal":
        model, loss_fn, batch = LanguageModel(50, 16), next_word_loss, window(torch.randint(50, (40, 20)), 0)
        description = model.description
    else:
        model, loss_fn, batch, description = Triangles(6, 2), squared_error, Regression.batch(0), Regression.DESCRIPTION
    module = experimental(model, description, optim.SGDConfig(), loss_fn, _internal_use={"onnx_opset_version": opset})
    expected, graph = module.eval_step(*batch), module._onnx_model
    onnx.checker.check_model(graph, full_check=True)
    assert [entry.version for entry in graph.opset_import] == [opset]
    trainer = experimental(graph, description, optim.SGDConfig(lr=0.1))
    torch.testing.assert_close(trainer.eval_step(*batch), expected, check_device=False)
    trainer.train_step(*batch)
    assert trainer.eval_step(*batch)[0] < expected[0]
