"""Read weights: our checkpoints, the original's TensorFlow 1 checkpoints, and those of timm and transformers."""

from resnet.model.pretrained.fitting import Pretrained
from resnet.model.pretrained.sources import load_weights

__all__ = ["Pretrained", "load_weights"]
