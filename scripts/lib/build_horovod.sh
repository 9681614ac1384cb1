#!/usr/bin/env bash
# Build Horovod from its checksummed source and install it beside the first python on PATH.
# usage: build_horovod.sh MPICXX NVCC NCCL_HOME   (the last two may be empty)
set -euo pipefail
mpicxx=$1 nvcc=$2 nccl_home=$3
lock=$(dirname "${BASH_SOURCE[0]}")/../../requirements/horovod.lock
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m pip download --no-deps --no-build-isolation --require-hashes -r "$lock" -d "$work"
tar -xzf "$work"/horovod-*.tar.gz -C "$work" --strip-components=1
cd "$work"

# It includes headers that TensorFlow no longer ships, and only serves allreduce inside XLA.
: >horovod/tensorflow/xla_mpi_ops.cc
# Its FlatBuffers assigns to a constant in a template that nothing uses, which GCC 14 refuses.
sed -i 's/const size_type count_;/size_type count_;/' third_party/flatbuffers/include/flatbuffers/stl_emulation.h
# Open MPI 5 wants two dashes; MPICH's launcher calls itself HYDRA.
sed -i -E -e "s/'-(bind-to|map-by|rank-by) /'--\1 /g" \
    -e "s/elif 'MPICH' in output/elif 'MPICH' in output or 'HYDRA' in output/" horovod/runner/mpi_run.py
# Open MPI 5's launcher exits with 0 when it loses a host, so on several hosts horovodrun stays to watch it.
sed -i "/^        os.execve(/i\\
        if mpi == _OMPI_IMPL and len(host_names) > 1:\\
            os.execve(sys.executable, [sys.executable, '-Pm', 'resnet.launch.horovodrun', mpirun_command], env)" \
    horovod/runner/mpi_run.py
# horovodrun loads all of TensorFlow, noisily, only to learn that this build has MPI.
sed -i -E 's/mpi_built\((verbose=verbose)?\)/True/' horovod/runner/launch.py

# Horovod's setup.py takes no CMake options and assumes make, so they go in through a wrapper.
# Its sources rely on three headers that GCC 14, which comes with conda's nvcc, no longer includes in passing.
cat >cmake-wrapper <<'WRAPPER'
#!/usr/bin/env bash
case $1 in
    --build) exec cmake --build . --parallel "$BUILD_JOBS" ;;
    *) exec cmake "$@" -G Ninja -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -DMPI_CXX_COMPILER="$BUILD_MPICXX" \
        -DCMAKE_CXX_FLAGS_RELWITHDEBINFO="-O2 -DNDEBUG -include cstdint -include stdexcept -include string" ;;
esac
WRAPPER
chmod +x cmake-wrapper
cores=$(nproc)
export HOROVOD_CMAKE=$work/cmake-wrapper BUILD_MPICXX=$mpicxx BUILD_JOBS=$((cores < 8 ? cores : 8))
export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1
export HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1
# A Cray wrapper is the compiler itself and brings MPI with it.
[[ $mpicxx != */CC ]] || export CXX=$mpicxx CRAYPE_LINK_TYPE=dynamic

if [[ -n $nvcc ]]; then
    if [[ -z $nccl_home ]]; then
        # NVIDIA's wheel has only the versioned library name, which CMake does not look for.
        wheel=$(python -c 'import nvidia.nccl as nccl; print(nccl.__path__[0])')
        ln -sf libnccl.so.2 "$wheel/lib/libnccl.so"
        nccl_home=$wheel
    fi
    # TensorFlow no longer exports this, so the library would link but not load.
    cat >>horovod/tensorflow/mpi_ops.cc <<'SOURCE'
GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(stream_executor::Stream* stream) {
  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}
SOURCE
    # This old copy of CMake's module looks for headers only beside nvcc, where conda has none. CMake's own asks nvcc.
    rm cmake/upstream/FindCUDAToolkit.cmake
    # nvcc cannot read GCC 14's headers as C++11.
    sed -i 's/CMAKE_CUDA_STANDARD 11/CMAKE_CUDA_STANDARD 17/' horovod/common/ops/cuda/CMakeLists.txt
    # Horovod compiles with this nvcc, but would ask the one on PATH which cards to compile for.
    export HOROVOD_CUDA_HOME=${nvcc%/bin/nvcc}
    sed -i "s/in \['nvcc', cuda_nvcc\]/in [cuda_nvcc]/" cmake/build_utils.py
    export HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_HOME=$nccl_home HOROVOD_NCCL_LINK=SHARED
fi

python -m pip install --verbose --no-deps --no-build-isolation --no-cache-dir --force-reinstall .
cd /
python -c 'import horovod.tensorflow'
