import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from resnet.checkpoints import file, folder
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.network import Network
from resnet.model.pretrained import load_weights
from resnet.model.variables import initial_weights, variable_shapes
from tests.learners import GOLDEN, formula_images, formula_weights
from tests.support import run
from tests.weights import from_the_hub, save_as_the_original_does, write_bundle

SMALL = ModelSpec(depth=50, width=2, class_num=7)
STANDARD = ModelSpec(architecture="v1.5", depth=34, width=2, class_num=3)
COUNTERS = {"Variable": np.zeros(7, np.float32), "Variable_1": np.zeros(7, np.float32)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, strict=True)


def as_torch(weights):
    kinds = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias"}
    kinds |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
    tensors = {"bn1.num_batches_tracked": np.array(5)}
    for name, value in weights.items():
        module, _, kind = name.replace("logits/dense", "fc").rpartition("/")
        tensors[f"{module}.{kinds[kind]}"] = (value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T).copy()
    return tensors


def test_our_checkpoint_gives_its_averaged_weights_without_tensorflow(tmp_path):
    weights = initial_weights(SMALL, 0)
    averaged = {"logits/dense/bias": np.ones(7, np.float32)}
    tensors = {f"model/{name}": value for name, value in weights.items()} | {"ema/logits/dense/bias": np.ones(7, "f")}
    for step in (9, 10):
        file.write(folder.path_for(tmp_path, step), file.Checkpoint(SMALL, step, tensors))
    for source, step in ((tmp_path, 10), (folder.path_for(tmp_path, 9), 9)):
        loaded = load_weights(source)
        assert (loaded.spec, loaded.origin, loaded.step) == (SMALL, "resnet-horovod", step)
        assert_same(loaded.weights, weights | averaged)
    code = "import sys, resnet.model.pretrained as p; p.load_weights(sys.argv[1]); print('tensorflow' in sys.modules)"
    assert run([sys.executable, "-c", code, tmp_path]).stdout == "False\n"


@pytest.mark.slow
def test_a_training_checkpoint_of_the_original_gives_the_golden_logits(tmp_path):
    golden = json.loads((GOLDEN / "variables_resnet50.json").read_text())
    spec = ModelSpec(depth=50, class_num=11166)
    weights = formula_weights(spec)
    extras = {entry["name"]: np.zeros(entry["shape"], np.float32) for entry in golden["training_extras"]}
    assert weights.keys() == {entry["name"] for entry in golden["variables"]}
    save_as_the_original_does(tmp_path / "model.ckpt", weights | extras | {"global_step": np.array(4400)}, 4400)
    loaded = load_weights(tmp_path)
    shutil.rmtree(tmp_path)
    assert (loaded.spec, loaded.origin, loaded.step) == (spec, "tensorflow1", 4400)
    _, logits = Network(spec, loaded.weights).apply(formula_images(65, 2, 65))
    np.testing.assert_allclose(logits[:, :512], np.load(GOLDEN / "forward.npz")["resnet50_65_infer_logits"], atol=5e-5)


@pytest.mark.parametrize("depth", [101, 152])
def test_depth_comes_from_the_names(depth, tmp_path):
    spec = ModelSpec(depth=depth, width=1, class_num=7)
    assert load_weights(write_bundle(tmp_path / "m", initial_weights(spec, 0) | COUNTERS)).spec == spec


def test_a_bundle_is_found_by_prefix_file_or_folder(tmp_path):
    weights = formula_weights(SMALL)
    for step in (9, 10):
        write_bundle(tmp_path / f"model.ckpt-{step}", weights | {"global_step": np.int64(step)})
    for name in ("", "model.ckpt-10", "model.ckpt-10.index", "model.ckpt-10.data-00000-of-00001"):
        loaded = load_weights(tmp_path / name)
        assert (loaded.step, loaded.spec.activation) == (10, "softmax")
        assert_same(loaded.weights, weights)

    write_bundle(tmp_path / "other", weights)
    with pytest.raises(UserError, match="several checkpoints"):
        load_weights(tmp_path)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/another/machine/model.ckpt-9"\n')
    assert load_weights(tmp_path).step == 9


@pytest.mark.parametrize("damage", ["no data", "cut data", "flipped data", "cut index"])
def test_a_damaged_bundle_is_refused(damage, tmp_path):
    prefix = write_bundle(tmp_path / "m", formula_weights(SMALL))
    path = next(tmp_path.glob(f"m.{damage.split()[1]}*"))
    content = path.read_bytes()
    path.write_bytes(content[:100] if "cut" in damage else bytes([content[0] ^ 1]) + content[1:])
    if damage == "no data":
        path.unlink()
    with pytest.raises(UserError, match=r"^cannot read [^\n]*again$"):
        load_weights(prefix)


def test_every_kind_of_mismatch_is_listed(tmp_path):
    weights = formula_weights(SMALL) | {"extra/kernel": np.ones(2, "f"), "logits/dense/bias": np.ones(8, "f")}
    del weights["stages_1_block_2/conv2_b2/conv2d/kernel"]
    weights["global_pool/bn/batch_normalization/beta"][0] = np.nan
    with pytest.raises(UserError) as raised:
        load_weights(write_bundle(tmp_path / "m", weights))
    for part in (
        "ResNet-50",
        "1 missing (stages_1_block_2/conv2_b2/conv2d/kernel)",
        "1 unexpected (extra/kernel)",
        "logits/dense/bias is [8], not [7]",
        "1 not finite (global_pool/bn/batch_normalization/beta)",
    ):
        assert part in str(raised.value)


@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_timm_weights_of_any_precision(kind, tmp_path):
    weights = {name: value.astype(kind) for name, value in formula_weights(STANDARD).items()}
    safetensors.numpy.save_file(as_torch(weights), tmp_path / "model.safetensors")
    loaded = load_weights(tmp_path)
    assert (loaded.origin, loaded.spec.depth, loaded.spec.class_num, loaded.spec.activation) == (
        "timm",
        34,
        3,
        "softmax",
    )
    assert (loaded.spec.mean, loaded.spec.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert_same(loaded.weights, {name: value.astype(np.float32) for name, value in weights.items()})


def test_timms_configuration_sets_preprocessing_and_names(tmp_path):
    safetensors.numpy.save_file(as_torch(formula_weights(STANDARD)), tmp_path / "model.safetensors")
    preprocessing = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "input_size": [3, 160, 160], "crop_pct": 0.9}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": preprocessing, "label_names": list("abc")}))
    spec = load_weights(tmp_path / "model.safetensors").spec
    assert (spec.mean, spec.std, spec.image_size, spec.eval_crop) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6), 160, 0.9)
    assert spec.class_names == ("a", "b", "c")


def test_a_variant_of_resnet_is_refused(tmp_path):
    tensors = as_torch(formula_weights(STANDARD)) | {"layer1.0.se.fc1.weight": np.ones((1, 2, 1, 1), "f")}
    safetensors.numpy.save_file(tensors, tmp_path / "se.safetensors")
    with pytest.raises(UserError, match=r"unexpected \(layer1.0.se.fc1"):
        load_weights(tmp_path / "se.safetensors")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone", None, "does not exist"),
        ("", None, "holds no checkpoint"),
        ("empty", b"", "damaged or no checkpoint"),
        ("weights.pth", b"PK\x03\x04", "pickle"),
        ("cut.safetensors", safetensors.numpy.save({"a": np.ones(9)})[:-8], "download it again"),
        ("other.safetensors", safetensors.numpy.save({"a": np.ones(9)}), "not a whole v1.5 ResNet"),
    ],
    ids=range(6),
)
def test_what_holds_no_weights_says_so(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_weights(tmp_path / name)


def test_a_node_without_a_network_is_told_the_cure(tmp_path):
    code = "from resnet.model.pretrained import load_weights; load_weights('hf:resnet18.a1_in1k')"
    done = run([sys.executable, "-c", code], status=1, env={"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path})
    assert "hf download timm/resnet18.a1_in1k" in done.stderr.splitlines()[-1]


# Every 50th logit of `pixels` below, from timm 1.0.32 on PyTorch 2.13.0 (CPU, float32).
PYTORCH_LOGITS = json.loads((GOLDEN.parent / "model" / "timm_logits.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["hf:resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k"])
def test_logits_are_pytorchs(source):
    loaded = from_the_hub(source)
    assert list(loaded.weights) == list(variable_shapes(loaded.spec))
    pixels = np.random.RandomState(7).randint(0, 256, (2, 14, 14, 3)).repeat(16, axis=1).repeat(16, axis=2)
    _, logits = Network(loaded.spec, loaded.weights).infer(pixels.astype(np.uint8))
    expected = PYTORCH_LOGITS[source.removeprefix("hf:").removeprefix("timm/")]
    np.testing.assert_allclose(logits[:, ::50], expected, atol=1e-4, rtol=0)
