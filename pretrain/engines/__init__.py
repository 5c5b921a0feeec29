"""What runs an objective's forward and backward passes: autograd, CUDA graphs or ONNX Runtime."""
