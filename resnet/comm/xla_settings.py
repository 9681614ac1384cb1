"""Set up XLA for a whole process. It reads its settings from the environment, once. A user's own flags win."""

import atexit
import collections
import contextlib
import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

OWN_FLAGS = os.environ.get("XLA_FLAGS", "")
_IN_CUDA_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"
# XLA keeps its compiled programs and autotuning here. A disk of the node's own can fail no other rank, and
# `CompileCache` copies between this and the run's folder. Whoever needs it first creates it.
_scratch: Path | None = None


def scratch_folder() -> Path | None:
    return _scratch


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """TensorFlow must first list its devices within this. Processes that we start later get no such setting."""
    global _scratch
    from tensorflow.python.eager.polymorphic_function import concrete_function

    _scratch = Path(tempfile.gettempdir(), f"resnet-xla-{uuid.uuid4().hex}")
    atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
    # A program is looked up by its function's name, which TensorFlow ends in a count of everything that the process
    # has made so far. Counting each name by itself gives the same one on every rank and after a restart.
    counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    concrete_function._inference_name = lambda name: f"__inference_{name}_own_{next(counts[name])}"
    own = os.environ.get("TF_XLA_FLAGS", "")
    os.environ["TF_XLA_FLAGS"] = f'--tf_xla_persistent_cache_directory="{_scratch}" {own}'
    try:
        yield
    finally:
        os.environ["TF_XLA_FLAGS"] = own


def tune_for_gpu(cuda_graphs: bool) -> None:
    """Call it before TensorFlow opens its devices."""
    from tensorflow.core.protobuf.config_pb2 import ConfigProto
    from tensorflow.python.eager import context

    flags = [
        "--xla_gpu_enable_triton_gemm=false",  # cuBLAS needs no compiling and little tuning.
        f"--xla_gpu_enable_command_buffer={_IN_CUDA_GRAPHS if cuda_graphs else ''}",
        "--xla_gpu_graph_min_graph_size=2",
        # The matrix products between convolutions have this layout.
        f"--xla_gpu_force_conv_nhwc={str(cuda_graphs).lower()}",
    ]
    if _scratch:
        _scratch.mkdir(mode=0o700, exist_ok=True)
        flags.append(f'--xla_gpu_per_fusion_autotune_cache_dir="{_scratch}"')
    os.environ["XLA_FLAGS"] = " ".join([*flags, OWN_FLAGS])
    # On a stream of its own, a copy to the card makes the host wait until the card has nothing left to do.
    config = context.context()._config = ConfigProto()
    config.gpu_options.experimental.stream_merge_options.merge_host_to_device_stream = cuda_graphs
