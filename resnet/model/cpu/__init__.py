"""Faster layers of TensorFlow's own ops, for a CPU without the compiled kernels: float32, NHWC and known shapes."""
