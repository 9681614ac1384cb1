"""Compile the kernels, once for each instruction set, since a login node need not be like the compute nodes."""

import functools
import hashlib
import itertools
import logging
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

from resnet.comm.threads import thread_count
from resnet.comm.world import World
from resnet.errors import UserError
from resnet.files import write_atomically

log = logging.getLogger(__name__)
_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw")
# The fastest set comes first. The features are named as in /proc/cpuinfo.
INSTRUCTION_SETS = {
    "amx": (*_AVX512, "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"),
    "avx512bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
}
SOURCE = Path(__file__).with_name("source")
_OPS = SOURCE / "ops.cc"  # Only this has TensorFlow's slow headers, so it is compiled once for all sets.
_GEMM = SOURCE / "gemm.cc"  # Only this differs between the sets that have AVX-512.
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
    return [path for path in paths.values() if path.exists()]


def kernel_sources() -> list[Path]:
    """Return the sources that do not need TensorFlow."""
    return [path for path in sorted(SOURCE.glob("*.cc")) if path != _OPS]


def command_for(source: Path, instruction_set: str) -> tuple[str, ...]:
    """Return the compiler with its flags, which lack only the output."""
    if source == _OPS:
        return *_compiler(), *_FLAGS, *tf.sysconfig.get_compile_flags(), "-O1", "-w", "-c", str(source)
    features = [each for each in INSTRUCTION_SETS[instruction_set] if source == _GEMM or each in _AVX512]
    flags = ["-m" + each.replace("amx_", "amx-").replace("_", "") for each in features]
    name = [f'-DRESNET_INSTRUCTION_SET="{instruction_set.title()}"'] if source == _GEMM else []
    return *_compiler(), *_FLAGS, *flags, *name, "-c", str(source)


def _compile(paths: dict[str, Path]) -> None:
    home = next(iter(paths.values())).parent
    home.mkdir(parents=True, exist_ok=True)
    commands = {name: [command_for(source, name) for source in (_OPS, *kernel_sources())] for name in paths}
    with tempfile.TemporaryDirectory(dir=home) as folder, ThreadPoolExecutor(thread_count(World())) as pool:
        distinct = dict.fromkeys(itertools.chain(*commands.values()))
        objects = {command: f"{folder}/{number}.o" for number, command in enumerate(distinct)}
        jobs = {command: pool.submit(_run, [*command, "-o", objects[command]]) for command in distinct}
        for name in reversed(paths):
            try:
                for command in commands[name]:
                    jobs[command].result()
            except UserError as error:
                if "avx512_bf16" not in INSTRUCTION_SETS[name]:
                    raise
                log.warning("WARNING: no kernels for %s, which only bfloat16 and int8 need: %s", name, error)
                continue
            library, parts = Path(folder, name), map(objects.get, commands[name])
            _run([*_compiler(), *map(str, parts), "-shared", *tf.sysconfig.get_link_flags(), "-o", str(library)])
            write_atomically(paths[name], library.read_bytes())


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
        raise UserError(f"{command[0]} could not compile the CPU kernels ({cause}); set CXX to GCC 11 or later")


@functools.cache
def _fingerprint() -> str:
    tensorflow = tf.version.VERSION, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION
    digest = hashlib.sha256(repr((_FLAGS, INSTRUCTION_SETS, tensorflow)).encode())
    for path in sorted([*SOURCE.glob("*.cc"), *SOURCE.glob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
