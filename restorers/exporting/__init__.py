"""Restorers as ONNX files."""
