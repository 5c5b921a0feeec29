"""Gradients through ONNX Runtime. All but `packages` and `engine` need the optional packages to import."""
