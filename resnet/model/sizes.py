"""Whether a network's weights serve at another input size."""

import dataclasses

from resnet.config.model import ModelSpec, Size
from resnet.errors import UserError
from resnet.model.architectures import describe_network
from resnet.model.variables import variable_shapes


def check_other_size(spec: ModelSpec, size: Size | None, flag: str) -> None:
    if size is None or size == spec.image_size:
        return
    if variable_shapes(dataclasses.replace(spec, image_size=size)) != variable_shapes(spec):
        raise UserError(f"the weights of {describe_network(spec)} fit only {spec.image_size} px; drop --{flag}")
