"""Reading and patching ONNX models."""
