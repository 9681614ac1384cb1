"""What is decided from the scheduler's variables, the libraries' headers and the ranks' findings."""

import os
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.comm import cuda, devices, fatbin, gpu_faults
from resnet.comm.allocation import gpu_allocation, select_gpus
from resnet.comm.cuda import Driver
from resnet.comm.devices import Device, Gpu
from resnet.comm.world import BadNodes, SharedError, World
from resnet.errors import UserError
from tests.gpu import stand_ins
from tests.gpu.stand_ins import PTX, SASS
from tests.support import run


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    "text",
    [
        "SLURM_GPUS_ON_NODE=1",
        "SLURM_GPUS=256",
        "SLURM_GPUS_PER_NODE=a100:4",
        "SLURM_GPUS_PER_SOCKET=v100:0,a100:1",
        "SLURM_GPUS_PER_TASK=1",
        "SLURM_JOB_GPUS=0",
        "SLURM_STEP_GPUS=0,1",
        "PBS_JOBID=7.head CUDA_VISIBLE_DEVICES=GPU-5ebe9f43",
        "PBS_JOBID=7.head CUDA_VISIBLE_DEVICES=0",
        "SGE_HGR_gpu=0",
        "SGE_HGR_gpu_card=gpu1",
        "SGE_HGR_NVIDIA_GPUS=1",
    ],
)
def test_an_allocation_is_recognised_and_its_variable_named(text):
    assert gpu_allocation(variables(text)) == text.split()[-1]


@pytest.mark.parametrize(
    "text",
    [
        "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=0 SLURM_JOB_GPUS= SLURM_GPUS_PER_NODE=a100:0",
        "CUDA_VISIBLE_DEVICES=0",
        "PBS_JOBID=7.head CUDA_VISIBLE_DEVICES=",
        "PBS_JOBID=7.head CUDA_VISIBLE_DEVICES=-1 PBS_GPUFILE=/no/such/file",
        "SGE_HGR_gpu= SGE_HGR_ngpus=0.000000 SGE_HGR_gpu_mem=4G",
    ],
)
def test_these_promise_no_gpu(text):
    assert gpu_allocation(variables(text)) is None


def test_torque_lists_gpus_in_a_file(tmp_path):
    environment = {"PBS_JOBID": "7.head", "PBS_GPUFILE": str(tmp_path / "gpus")}
    (tmp_path / "gpus").write_text("\n")
    assert gpu_allocation(environment) is None
    (tmp_path / "gpus").write_text("node1-gpu0\n")
    assert gpu_allocation(environment) == f"PBS_GPUFILE={tmp_path}/gpus"


def uuid(kind, number):
    return f"{kind}-" + "####-##-##-##-######".replace("#", f"{number:02x}")


GPU, MIG = [uuid("GPU", number) for number in range(4)], [uuid("MIG", 16 + number) for number in range(3)]


@pytest.fixture
def selected(monkeypatch):
    """What CUDA_VISIBLE_DEVICES becomes for each of three ranks on node2."""

    def select(environment, cards=4, slices=0):
        monkeypatch.setenv("PATH", f"{stand_ins.SOURCES}:{os.defpath}" if cards else "")
        monkeypatch.setenv("MOCK_GPUS", str(cards))
        monkeypatch.setenv("MOCK_SLICES", str(slices))
        ranks = [dict(environment) for _ in range(3)]
        for rank, own in enumerate(ranks):
            select_gpus("Node2.site", rank, own)
        assert all(("NCCL_MULTI_RANK_GPU_ENABLE" in own) == bool(slices) for own in ranks)
        return [own.get("CUDA_VISIBLE_DEVICES") for own in ranks]

    return select


@pytest.mark.parametrize(
    ("environment", "cards", "visible"),
    [
        ({"SGE_HGR_gpu": "2"}, 4, GPU[2]),
        ({"SGE_HGR_gpu": "gpu3 gpu1 gpu1"}, 4, f"{GPU[3]},{GPU[1]}"),
        ({"SGE_HGR_GPU": GPU[1]}, 4, GPU[1]),
        ({"SGE_HGR_gpu": "2 3"}, 2, f"{GPU[0]},{GPU[1]}"),  # a control group shows only these
        ({"SGE_HGR_gpu": "2"}, 0, "2"),  # there is no nvidia-smi
        ({"SGE_HGR_gpu": "0", "RESNET_GPUS": "node1=0 node2=3 node22=1"}, 4, GPU[3]),
        ({"SGE_HGR_gpu": "second", "CUDA_VISIBLE_DEVICES": "1"}, 4, "1"),
        ({"SGE_HGR_gpu": "2", "CUDA_VISIBLE_DEVICES": ""}, 4, ""),
        ({"SGE_HGR_gpu": "2.000000"}, 4, None),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, 4, "1,0"),
        ({}, 4, None),
    ],
)
def test_ranks_see_the_granted_cards_and_no_others(selected, environment, cards, visible):
    assert selected(environment, cards) == [visible] * 3


@pytest.mark.parametrize("visible", [None, ",".join(MIG), "0,1,2", GPU[0]])
def test_each_rank_has_its_own_mig_slice(selected, visible):
    assert selected({"CUDA_VISIBLE_DEVICES": visible} if visible else {}, cards=1, slices=3) == MIG


@pytest.mark.parametrize("name", ["gpu4", "left"])
def test_a_grant_that_names_no_card_is_not_guessed_at(selected, name):
    with pytest.raises(UserError, match=f"granted the GPU '{name}' on Node2.site.*set CUDA_VISIBLE_DEVICES"):
        selected({"SGE_HGR_gpu": name})


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    section = stand_ins.fatbin((SASS, 61), (SASS, 80)) + stand_ins.fatbin((8, 50), (PTX, 100))
    return stand_ins.build_library(tmp_path_factory.mktemp("library") / "libsome.so", section)


def test_sass_serves_one_major_version_and_ptx_all_later_cards(library):
    assert fatbin.describe(fatbin.codes(library)) == "sm_61 sm_80 compute_100"
    cards = 52, 60, 61, 62, 70, 80, 89, 90, 100, 120
    assert [card for card in cards if fatbin.lacks(library, card)] == [52, 60, 70, 90]


def test_a_file_without_gpu_code_refuses_no_card(tmp_path):
    (tmp_path / "script.so").write_text("INPUT(libsome.so.1)")
    for path in stand_ins.build_library(tmp_path / "plain.so"), tmp_path / "script.so", tmp_path / "absent.so":
        assert not fatbin.lacks(path, 60)


@given(st.data())
def test_a_damaged_library_is_read_as_far_as_it_is_sound(library, data):
    content = bytearray(library.read_bytes())
    second = content.rindex(b"\x50\xed\x55\xba")
    at = data.draw(st.integers(second, second + 150))
    content[at : at + 8] = data.draw(st.binary(min_size=8, max_size=8))
    damaged = library.with_name("damaged.so")
    damaged.write_bytes(content)
    assert list(map(str, fatbin.codes(damaged)))[:2] == ["sm_61", "sm_80"]
    damaged.write_bytes(content[: data.draw(st.integers(0, second))])
    assert not fatbin.lacks(damaged, 60)


def test_a_sites_library_wins_over_the_wheel_and_a_broken_one_is_explained(gpu_node, tmp_path):
    site_cublas = stand_ins.build_library(tmp_path / "libcublas.so.12")
    (tmp_path / "libcufft.so.11").write_text("cut short")
    code = """from resnet.comm import cuda, gpu_faults
print(cuda.files_with_gpu_code()["cuBLAS"])
print(gpu_faults.why_none_is_listed(cuda.query_driver()))"""
    env = gpu_node | {"LD_LIBRARY_PATH": f"{tmp_path}:{gpu_node['LD_LIBRARY_PATH']}"}
    cublas, fault = run([sys.executable, "-c", code], env=env).stdout.splitlines()
    assert cublas == str(site_cublas)
    assert fault.startswith(f"libcufft.so.11 ({tmp_path}/libcufft.so.11: file too short) cannot be loaded")


def test_the_wheels_ptxas_comes_before_a_toolkits(tmp_path):
    ptxas = tmp_path / "nvidia/cuda_nvcc/bin/ptxas"
    ptxas.parent.mkdir(parents=True)
    ptxas.touch(0o755)
    code = "import shutil; from resnet.comm import cuda; cuda.load(); print(shutil.which('ptxas'))"
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert run([sys.executable, "-c", code], env=env).stdout.strip() == str(ptxas)


def test_faults_of_the_driver_name_their_cure(monkeypatch):
    assert "no NVIDIA driver" in gpu_faults.why_none_is_listed(None)
    assert "driver 525 or later" in gpu_faults.why_unusable(Driver((11, 8), ("a",)), "V100", 70)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    fault = gpu_faults.why_none_is_listed(Driver((12, 9), error="CUDA_ERROR_NO_DEVICE"))
    assert "(CUDA_ERROR_NO_DEVICE) with CUDA_VISIBLE_DEVICES='7'" in fault


def test_a_horovod_from_a_later_toolkit_is_refused(monkeypatch, library):
    monkeypatch.setattr(cuda, "files_with_gpu_code", lambda: {"Horovod": library})
    assert "load a CUDA 12 toolkit" in gpu_faults.why_unusable(Driver((13, 0), ("a",)), "V100", 70)
    assert gpu_faults.why_unusable(Driver((13, 0), ("a",)), "A100", 80) is None


def working(host, index=0, identity=None, model="P100"):
    gpu = Gpu(index, model, identity or f"bus{index}")
    return Device(host, (gpu,), gpu, has_driver=True)


def lacking(host, **more):
    return Device(host, fault="the cause; the cure", **more)


class EveryRank(World):
    """Stands for a rank that is not asked for TensorFlow's reason."""

    def __init__(self, size):
        self.rank, self.size = size, size

    def allgather(self, value):
        return [value] * self.size


def require(found, setting="auto"):
    devices.require_gpus(EveryRank(len(found)), found, setting)


@pytest.mark.parametrize("bad", [lacking("b"), replace(working("b"), fault="the cause; the cure")])
def test_only_the_nodes_at_fault_are_blamed(bad):
    with pytest.raises(BadNodes, match="ranks 1-2,4 on b, d cannot.*other ranks can. On b, the cause") as caught:
        require([working("a"), bad, bad, working("c"), replace(bad, host="d")])
    assert caught.value.hosts == ("b", "d")


@pytest.mark.parametrize(
    ("found", "setting", "message"),
    [
        ([lacking("a"), lacking("b")], "gpu", "no rank can use a GPU, though --device=gpu"),
        ([lacking("a", allocation="SGE_HGR_gpu=0"), lacking("b")], "auto", "no rank.*SGE_HGR_gpu=0"),
        ([working("a"), lacking("a"), working("b"), lacking("b")], "auto", "ranks 1,3 on a, b cannot"),
    ],
)
def test_a_fault_of_every_node_is_a_mistake(found, setting, message):
    with pytest.raises(SharedError, match=message):
        require(found, setting)


def test_a_cpu_job_goes_on_and_is_warned_only_beside_a_driver():
    with_driver = [lacking("a"), lacking("b", has_driver=True), lacking("c", has_driver=True)]
    require(with_driver)
    require([lacking("a", allocation="SLURM_GPUS=1")], "cpu")
    [caution] = devices.cautions(with_driver, "auto")
    assert "b has an NVIDIA driver: the cause; the cure" in caution
    assert devices.cautions(with_driver, "cpu") == devices.cautions([lacking("a")], "auto") == []


def test_256_ranks_fit_one_line():
    found = [working(f"n{rank // 4}", rank % 4, model="V100" if rank // 4 == 9 else "P100") for rank in range(256)]
    assert devices.summary(found) == (
        "P100 (GPU:0-3) for ranks 0-35,40-255 on n0, n1, n2, n3, n4, n5, n6, n7 and 55 more; "
        "V100 (GPU:0-3) for ranks 36-39 on n9"
    )
    assert devices.cautions(found, "auto") == []


def test_sharing_goes_by_identity_and_not_by_index():
    assert devices.cautions([working("a", 0, "x"), working("a", 0, "y"), working("b", 0, "x")], "auto") == []
    [caution] = devices.cautions([working("a", 0, "x"), working("a", 0, "y"), working("a", 1, "x")], "auto")
    assert caution.startswith("ranks 0,2 share x on a; ")
