"""What a trainer runs: a torch module or an ONNX graph, with the trainer's own copy of the weights."""
