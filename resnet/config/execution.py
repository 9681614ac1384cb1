"""Settings of how a trained network is computed."""

from dataclasses import dataclass

from resnet.config.declare import Settings, setting

PRECISIONS = ("float32", "bfloat16", "float16")
CPU_KERNELS = ("auto", "avx512", "avx2", "tensorflow")


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(Settings):
    """Speed"""

    precision: str = setting("float32", "Type of activations.", choices=PRECISIONS)
    xla: bool | None = setting(None, "Compile the network with XLA. Default: on a GPU, from the second batch on.")
    cpu_kernels: str = setting(
        "auto",
        "What runs on a CPU in float32 without XLA; auto prefers the kernels from `resnet compile`.",
        choices=CPU_KERNELS,
    )
