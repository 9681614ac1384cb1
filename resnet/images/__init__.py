"""Image files as a viewer shows them. Never loads TensorFlow."""

from resnet.images.faults import BadImage
from resnet.images.jpeg import MAX_PIXELS, plain_jpeg_size
from resnet.images.pictures import decode

__all__ = ["MAX_PIXELS", "BadImage", "decode", "plain_jpeg_size"]
