"""Model export: a node table, text rules, per-feature curves and ONNX."""
