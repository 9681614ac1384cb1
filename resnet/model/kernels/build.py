"""Compile the kernels, once for each instruction set, since a login node need not be like the compute nodes."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorflow as tf

from resnet.errors import UserError
from resnet.files import write_atomically

# The fastest set comes first. The names of the features are both the compiler's and those of /proc/cpuinfo.
INSTRUCTION_SETS = {"avx512": ("avx512f", "avx2", "fma"), "avx2": ("avx2", "fma")}
SOURCE = Path(__file__).with_name("source")
_OPS = SOURCE / "ops.cc"  # Only this has TensorFlow's slow headers, so it is compiled once for all sets.
_FLAGS = (
    # A site's compiler wrapper may aim at the login node, or assume that NaN never occurs.
    *("-march=x86-64", "-fno-fast-math"),
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-ffp-contract=fast", "-DNDEBUG"),
)


def library_path(instruction_set: str) -> Path:
    """A library is named after all that it is made from, so that a stale library is never loaded."""
    home = os.environ.get("RESNET_KERNELS_DIR") or Path(sys.prefix, "lib", "resnet-horovod")
    return Path(home, f"{instruction_set}-{_fingerprint()}.so")


def compile_missing() -> list[Path]:
    """Return the path of every library, also of those that were there."""
    if platform.machine() != "x86_64":
        raise UserError(f"the CPU kernels are for x86-64, not {platform.machine()}; training works without them")
    paths = {name: library_path(name) for name in INSTRUCTION_SETS}
    if missing := {name: path for name, path in paths.items() if not path.exists()}:
        try:
            _compile(missing)
        except OSError as error:
            raise UserError(
                f"cannot write {error.filename}: {error.strerror}; set RESNET_KERNELS_DIR to a folder of yours"
            ) from error
    return list(paths.values())


def kernel_command(instruction_set: str) -> list[str]:
    """The compiler, its flags, and the sources that do not need TensorFlow."""
    features = [f"-m{feature}" for feature in INSTRUCTION_SETS[instruction_set]]
    sources = [str(path) for path in sorted(SOURCE.glob("*.cc")) if path != _OPS]
    return [*_compiler(), *_FLAGS, *features, *sources]


def _compile(paths: dict[str, Path]) -> None:
    home = next(iter(paths.values())).parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as folder:
        ops = f"{folder}/ops.o"
        _run([*_compiler(), *_FLAGS, *tf.sysconfig.get_compile_flags(), "-O1", "-w", "-c", str(_OPS), "-o", ops])

        def link(name: str) -> None:
            library = Path(folder, name)
            _run([*kernel_command(name), ops, "-shared", *tf.sysconfig.get_link_flags(), "-o", str(library)])
            write_atomically(paths[name], library.read_bytes())

        with ThreadPoolExecutor() as pool:
            list(pool.map(link, paths))


def _compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise UserError(f"cannot read CXX ({error}); set it to a compiler's command") from error
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} was not found; load a compiler module (GCC 9 or later), or set CXX")
    return command


def _run(command: Sequence[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise UserError(f"{command[0]} could not compile the CPU kernels ({cause}); set CXX to GCC 9 or later")


@functools.cache
def _fingerprint() -> str:
    tensorflow = tf.version.VERSION, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION
    digest = hashlib.sha256(repr((_FLAGS, INSTRUCTION_SETS, tensorflow)).encode())
    for path in sorted([*SOURCE.glob("*.cc"), *SOURCE.glob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
