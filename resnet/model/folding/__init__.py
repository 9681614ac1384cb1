"""Layers whose weights do not change: batch norm is folded into the convolutions, and each kernel is prepared once."""
