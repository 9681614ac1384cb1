"""Faster forms of the layers for training on a CPU: float32, NHWC and known shapes."""
