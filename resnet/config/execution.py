"""Settings of how a network is computed."""

from dataclasses import dataclass

from resnet.config.declare import Settings, setting
from resnet.config.durations import parse_seconds

PRECISIONS = ("float32", "bfloat16", "float16")
FEATURE_PRECISIONS = ("float32", "bfloat16", "int8")
CPU_KERNELS = ("auto", "amx", "avx512bf16", "avx512vnni", "avx512", "avx2", "tensorflow")


@dataclass(frozen=True)
class FastPaths:
    """Ways of computing that a run uses only if its device passes the self-check with them."""

    xla: bool = True
    cuda_graphs: bool = True  # Copies to the card queue up behind the graphs, so that the host never waits.
    fused_attention: bool = True  # This is cuDNN's attention.
    tf32: bool = True  # It applies to the float32 products of a backbone in training.

    def usable(self, xla: bool, deterministic: bool) -> "FastPaths":
        """Drop the paths that these flags rule out. cuDNN's attention adds up its gradient in no fixed order."""
        return FastPaths(xla, xla and self.cuda_graphs, xla and self.fused_attention and not deterministic, self.tf32)


PLAIN = FastPaths(xla=False, cuda_graphs=False, fused_attention=False, tf32=False)


@dataclass(frozen=True, kw_only=True)
class RankSettings(Settings):
    """Ranks"""

    stall_timeout: float = setting(
        1800.0, "End the job after this long without progress; 0 is never.", parse=parse_seconds
    )


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(Settings):
    """Speed"""

    precision: str = setting(
        "float32", "Arithmetic of the backbone. int8 is for a CPU's dense layers.", choices=(*PRECISIONS, "int8")
    )
    xla: bool | None = setting(None, "Compile the network with XLA. Default: on a GPU, from the second batch on.")
    cpu_kernels: str = setting(
        "auto",
        "What runs on a CPU without XLA or float16; auto prefers the kernels from `resnet compile`.",
        choices=CPU_KERNELS,
    )
