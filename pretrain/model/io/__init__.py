"""Models on disk: `transformers` folders and ONNX files."""
