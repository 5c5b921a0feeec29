"""The debug graphs: the forward pass, with its gradients, with the optimizer, and as ONNX Runtime optimises that.

The trainer updates in torch. The optimizer nodes here are functions of standard operators that state the same
update, so a dump is a whole step that any ONNX Runtime with the training operators can run.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx.parser
from onnx import ModelProto, TensorProto, helper, numpy_helper
from torch import Tensor

from pretrain.compat._networks.network import Network
from pretrain.compat.orttrainer_options import _GraphSavePaths
from pretrain.engines.onnx import gradients, graphs
from pretrain.engines.onnx.packages import require_runtime
from pretrain.optim import Adam, Lamb
from pretrain.optim.adam import Adaptive
from pretrain.optim.optimizer import Optimizer

_DOMAIN = "pretrain"
_ADAPTIVE = "w, scaled, scale, norm, lr, m, v, t, clip, alpha, beta, epsilon, decay, corrects"
_MOMENTS = """
    one = Constant<value_float = 1.0>()
    true_norm = Div(norm, scale) excess = Div(true_norm, clip) shrink = Max(one, excess)
    divisor = Mul(scale, shrink) g = Div(scaled, divisor) g2 = Mul(g, g)
    m_gap = Sub(m, g) m_kept = Mul(alpha, m_gap) new_m = Add(g, m_kept)
    v_gap = Sub(v, g2) v_kept = Mul(beta, v_gap) new_v = Add(g2, v_kept)
    alpha_t = Pow(alpha, t) a_bias = Mul(corrects, alpha_t) a = Sub(one, a_bias)
    beta_t = Pow(beta, t) b_bias = Mul(corrects, beta_t) b = Sub(one, b_bias)
    mean = Div(new_m, a) square = Div(new_v, b) root = Sqrt(square)
"""
_DIRECTION = "spread = Add(root, epsilon) pull = Div(mean, spread) decayed = Mul(decay, w) d = Add(pull, decayed)"
_STEP = "change = Mul(lr, d) new_w = Sub(w, change)"
_FUNCTIONS = {
    "SGDOptimizer": f"(w, scaled, scale, norm, lr) => (new_w) {{ d = Div(scaled, scale) {_STEP} }}",
    "AdamOptimizer": f"({_ADAPTIVE}) => (new_w, new_m, new_v) {{ {_MOMENTS} {_DIRECTION} {_STEP} }}",
    "AdamOptimizerDecayAfterUpdate": f"""({_ADAPTIVE}) => (new_w, new_m, new_v) {{ {_MOMENTS}
        root_b = Sqrt(b) early = Div(epsilon, root_b) spread = Add(root, early) d = Div(mean, spread)
        change = Mul(lr, d) moved = Sub(w, change) lost = Mul(lr, decay) kept = Sub(one, lost) new_w = Mul(moved, kept)
    }}""",
    "LambOptimizer": f"""({_ADAPTIVE}, low, high) => (new_w, new_m, new_v) {{ {_MOMENTS} {_DIRECTION}
        w_norm = ReduceL2<keepdims = 0>(w) d_norm = ReduceL2<keepdims = 0>(d)
        free = Div(w_norm, d_norm) above = Max(free, low) bounded = Min(above, high)
        zero = Constant<value_float = 0.0>() least = Min(w_norm, d_norm) usable = Greater(least, zero)
        ratio = Where(usable, bounded, one) rate = Mul(lr, ratio) change = Mul(rate, d) new_w = Sub(w, change)
    }}""",
}


def write_dumps(paths: _GraphSavePaths, network: Network, loss: str, optimizer: Optimizer) -> None:
    forward = network.to_onnx(graphs.OPSET)
    _save(forward, paths.model_after_graph_transforms_path)
    optimised = paths.model_with_training_graph_after_optimization_path
    if not (paths.model_with_gradient_graph_path or paths.model_with_training_graph_path or optimised):
        return

    runtime = require_runtime("a dump of the gradient graph")
    reached = gradients.trainable_names(forward, loss)
    weights = {name: weight for name, weight in network.trainable.items() if name in reached}
    gradient = gradients.gradient_graph(graphs.with_weights_as_inputs(forward, weights), loss, weights)
    gradient = graphs.with_weights(gradient, weights)
    _save(gradient, paths.model_with_gradient_graph_path)
    _add_optimizer(gradient, weights, optimizer)
    _save(gradient, paths.model_with_training_graph_path)
    if optimised:
        options = runtime.SessionOptions()
        options.log_severity_level, options.optimized_model_filepath = 3, optimised
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        runtime.InferenceSession(gradient.SerializeToString(), options, ["CPUExecutionProvider"])


def _save(model: ModelProto, path: str) -> None:
    if path:
        onnx.save(model, path, format="protobuf")


def _add_optimizer(model: ModelProto, weights: Mapping[str, Tensor], optimizer: Optimizer) -> None:
    """Adds the input `Learning_Rate`, and an output `<name>_new` for each weight and moment, at the first update."""
    graph = model.graph

    def constant(name: str, value: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def node(operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    graph.input.append(helper.make_tensor_value_info("Learning_Rate", TensorProto.FLOAT, []))
    squares = [node("ReduceSumSquare", [f"{name}_grad"], f"{name}_grad_squares", keepdims=0) for name in weights]
    norm = node("Sqrt", [node("Sum", squares, "gradient_squares")], "gradient_norm")
    used = set()
    for name, weight in weights.items():
        settings = optimizer.for_parameter(name, weight)
        inputs, updated = [name, f"{name}_grad", gradients.SCALE, norm, "Learning_Rate"], [name]
        operator = f"{type(settings).__name__}Optimizer"
        if isinstance(settings, Adaptive):
            updated += [constant(f"Moment_{number}_{name}", np.zeros(weight.shape)) for number in (1, 2)]
            numbers = {
                "Update_Count": 1,
                "max_norm_clip": settings.max_grad_norm or math.inf,
                "alpha": settings.betas[0],
                "beta": settings.betas[1],
                "epsilon": settings.epsilon,
                "lambda": settings.weight_decay,
                "do_bias_correction": settings.bias_correction,
            }
            if isinstance(settings, Lamb):
                numbers["ratio_min"], numbers["ratio_max"] = settings.ratio_bounds
            elif isinstance(settings, Adam) and settings.decay_after_update:
                operator += "DecayAfterUpdate"
            inputs += updated[1:] + [constant(f"{key}_{name}", value) for key, value in numbers.items()]
        outputs = [f"{value}_new" for value in updated]
        graph.node.append(helper.make_node(operator, inputs, outputs, f"{operator}_{name}", domain=_DOMAIN))
        graph.output.extend(helper.make_tensor_value_info(value, TensorProto.FLOAT, weight.shape) for value in outputs)
        used.add(operator)

    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    header = f'<domain: "{_DOMAIN}", opset_import: ["": {opset}]>'
    model.functions.extend(onnx.parser.parse_function(f"{header} {name} {_FUNCTIONS[name]}") for name in sorted(used))
    model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    model.ir_version = max(model.ir_version, 8)  # the first with functions
