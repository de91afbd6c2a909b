"""Models in the formats of other programs: ONNX, and the MMVP authors' checkpoints."""
