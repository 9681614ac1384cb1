"""The former names of Network, until their callers have moved."""

from typing import Any

from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.model.backend import Backend
from resnet.model.network import Network


class Predictor(Network):
    def __init__(self, spec: ModelSpec, weights: Any, settings: InferenceSettings | None = None) -> None:
        super().__init__(spec, weights, Backend.for_inference(spec, settings or InferenceSettings()))


class BackboneNetwork(Predictor):
    def __init__(self, spec: ModelSpec, weights: Any, cpu_kernels: str = "auto", xla: bool | None = None) -> None:
        super().__init__(spec, weights, InferenceSettings(cpu_kernels=cpu_kernels, xla=xla))


class HeadNetwork(Network):
    def __init__(self, spec: ModelSpec, weights: Any, *former: Any) -> None:
        super().__init__(spec, weights, *(former or [Backend(head_only=True)]))
