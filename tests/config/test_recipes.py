import dataclasses
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.cli.train import read_config
from resnet.comm.devices import Gpu
from resnet.comm.runtime import Runtime
from resnet.comm.self_check import possible_paths
from resnet.comm.world import World
from resnet.config.recipes import shipped_recipes
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig, load_recipe
from resnet.errors import UserError
from resnet.training.setup.resolve import resolve, split_batch

ORIGINAL_FLAGS = """--image_size=224 --class_num=11166 --resnet_size=101 --mask_thres=0.7 --neg_select=0.1
--batch_size=4 --with_bbox=FALSE --batch_norm_decay=0.997 --batch_norm_epsilon=1e-5 --lr=0.08 --lr_decay_step=110000
--lr_decay_factor=0.1 --weight_decay=0.0001 --max_iter=440000 --snapshot=4400 --warmup=35200 --lr_warmup=0.01
--lr_warmup_decay_step=4400 --lr_warmup_decay_factor=1.297 --log_interval=100 --data_format=NCHW"""


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None, **others):
        for name, content in {"top": text, **others}.items():
            (tmp_path / f"{name}.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(str(tmp_path / "top.yaml"), overrides or {})

    return load


def test_ml_images_is_the_original_flag_line():
    configs = read_config(["--config=ml-images"]), read_config(ORIGINAL_FLAGS.split())
    recipe, original = (resolve(config, DataFacts(1, 11166), 1) for config in configs)
    assert recipe == original


def test_the_recipe_for_modern_cards_keeps_the_jobs_global_batch_and_schedule():
    original, modern = (read_config([f"--config={name}"]) for name in ("ml-images", "ml-images-bf16"))
    assert dataclasses.replace(modern, precision="float32", batch_size=4, global_batch_size=None) == original
    assert modern.precision == "bfloat16"
    for ranks, passes in ((8, 2), (16, 1)):
        assert dataclasses.astuple(split_batch(modern, ranks)) == (
            64,
            passes,
            split_batch(original, 256).global_batch_size,
        )


@pytest.mark.parametrize(
    "flags, architecture, lines",
    [
        ("--config=ml-images", 80, 1),
        ("--config=ml-images --global_batch_size=4096 --lr=0.04", 90, 1),
        ("--config=ml-images", 70, 0),
        ("--config=ml-images", None, 0),
        ("--config=ml-images --batch_size=32", 90, 0),
        ("--config=ml-images --precision=bfloat16", 90, 0),
        ("--config=ml-images-bf16", 90, 0),
        ("--batch_size=4", 90, 0),
    ],
)
def test_the_log_points_to_that_recipe_on_a_modern_card(flags, architecture, lines, caplog, monkeypatch):
    from resnet.training.setup import assemble

    monkeypatch.setattr(assemble, "log", logging.getLogger("described"))  # the package's own does not propagate
    gpu = architecture and Gpu(0, "card", architecture=architecture)
    runtime = Runtime(1, gpu and str(gpu), possible_paths(gpu))
    with caplog.at_level(logging.INFO):
        assemble._describe(
            resolve(read_config(flags.split()), DataFacts(1, 11166), 1, runtime), World(), runtime, "", {}
        )
    assert caplog.text.count("--config=ml-images-bf16") == lines


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_are_valid(name):
    recipe = load_recipe(name, {"pretrain_ckpt": "weights", "data_dir": "data"})
    assert TrainConfig(**recipe.settings).data_dir == "data"
    assert recipe.job.nodes >= 1


def test_fine_tuning_asks_for_weights():
    with pytest.raises(UserError, match="give --pretrain_ckpt"):
        load_recipe("imagenet-finetune", {})


def test_later_parents_then_the_file_then_flags_win(load):
    recipe = load(
        "defaults: [a, b.yaml]\nwidth: 3\nlr: 3\njob: {container: {gpus: false}}",
        {"lr": 4.0, "job.nodes": "4"},
        a="batch_size: 1\nimage_size: 11\nwidth: 1\njob: {container: a.sif, nodes: 1}",
        b="image_size: 22\nwidth: 2",
    )
    assert recipe.settings == {"batch_size": 1, "image_size": 22, "width": 3, "lr": 4.0}
    assert (recipe.job.nodes, recipe.job.container.image, recipe.job.container.gpus) == (4, "a.sif", False)


def test_a_file_may_inherit_from_the_shipped_recipe_of_its_name(tmp_path):
    (tmp_path / "ml-images.yaml").write_text("defaults: ml-images\nlr: 1")
    settings = load_recipe(str(tmp_path / "ml-images.yaml"), {}).settings
    assert (settings["lr"], settings["class_num"]) == (1, 11166)


def test_interpolation_sees_flags_defaults_and_variables(load, monkeypatch):
    monkeypatch.setenv("HERE", "/a b")
    text = """
vars: {rate: 0.1}
batch_size: 8
lr: ${mul:${vars.rate},${batch_size}}
global_batch_size: ${mul:${batch_size}, ${job.nodes}}
model_dir: ${oc.env:HERE}/${image_size}-\\${x}
job: {nodes: 2}
"""
    settings = load(text, {"batch_size": 30}).settings
    assert settings == {"batch_size": 30, "lr": 3, "global_batch_size": 60, "model_dir": "/a b/224-${x}"}


def test_an_alias_follows_its_setting(load):
    text = "epochs: 10\nwarmup_epochs: ${mul:${epochs},0.1}\nwith_bbox: FALSE"
    assert load(text).settings == {"max_iter": "10epochs", "warmup": "1epochs"}
    assert load(text, {"max_iter": "25epochs"}).settings == {"max_iter": "25epochs", "warmup": "2.5epochs"}
    with pytest.raises(UserError, match="give --epochs"):
        load(text, {"max_iter": 100})


@given(st.text("\\${}:a ?'", min_size=1, max_size=12))
def test_a_flag_stays_text_when_interpolated(tmp_path_factory, text):
    recipe = tmp_path_factory.getbasetemp() / "text.yaml"
    recipe.write_text("log_dir: ${model_dir}/logs")
    if text != "???":
        assert load_recipe(str(recipe), {"model_dir": text}).settings == {"log_dir": f"{text}/logs", "model_dir": text}


def test_yaml_does_not_guess_types(load):
    recipe = load("random_seed: 010\ndata_dir: no\nlr: 1e-3\njob: {time_limit: 12:00:00, account: 0x1F}")
    assert recipe.settings == {"random_seed": 10, "data_dir": "no", "lr": 0.001}
    assert (recipe.job.time_limit, recipe.job.account) == (43200, "0x1F")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    assert load("data_dir: é\r\nlr: 1\r\n".encode(encoding)).settings == {"data_dir": "é", "lr": 1}


@pytest.mark.parametrize(
    "parent, message",
    [
        ("lrr: 1", r"unknown key 'lrr'; did you mean lr\?"),
        ("nodes: 1", r"did you mean job\.nodes"),
        ("job: {nodez: 1}", r"job\.nodez: unknown key; did you mean nodes"),
        ("job: {inputs: [{source: a, target: b}]}", r"job\.inputs\.0\.target: unknown key"),
        ("job: {inputs: [{source: a}]}", "`destination` is needed"),
        ("job: {time_limit: 30:00}", r"job\.time_limit: use seconds"),
        ("job: {time_limit: 30}", "add a unit"),
        ("job: {memory: 64}", r"job\.memory: use a size with its unit"),
        ("job: {name: ../up}", "without a slash"),
        ("job: {gateway: -oProxyCommand=x}", "use HOST or USER@HOST"),
        ("job: {env: {set: {WANDB_API_KEY: abc}}}", "job.env.keep"),
        ("job: {inputs: [{source: 'https://me:pw@host/a', destination: b}]}", "holds a secret"),
        ("job: 3", "use keys such as"),
        ("data_dir: ${oc.env:AWS_SECRET_ACCESS_KEY}", "the secret AWS_SECRET_ACCESS_KEY would be saved"),
        ("defaults: [top]", r"defaults: a cycle, .*top.yaml -> .*parent.yaml -> .*top.yaml"),
        ("defaults: [ml-image]", "did you mean ml-images"),
        ("lr: ${width}\nwidth: ${mul:${lr},2}", "a cycle, lr -> width -> lr"),
        ("lr: ${nothing}", "lr: cannot resolve"),
        ("lr: ${mul:a,2}", "mul needs two or more numbers"),
        ("lr: ${mul:1", "lr: cannot parse"),
        ("lr: fast", "lr=fast: use a finite number"),
        ("lr: [1]", "use a finite number"),
        ("lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("epochs: 1\nmax_iter: 2", "the same setting"),
        ("job:\n\tnodes: 1", "line 2"),
        ("- lr", "not a recipe"),
        ("", "is empty"),
        ("lr: !!python/object/apply:print [1]", "not supported"),
        ("vars: &a [*a]", "contains itself"),
        (b"lr: \xff\xfe\x00", "UTF-8"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
    ],
)
def test_a_mistake_names_its_file_and_key(load, parent, message):
    with pytest.raises(UserError, match=message) as caught:
        load("defaults: [parent]", parent=parent).job  # noqa: B018
    assert "parent.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_values_that_explode_are_refused(load):
    doubling = "".join(f"  v{n + 1}: ${{vars.v{n}}}${{vars.v{n}}}\n" for n in range(40))
    with pytest.raises(UserError, match="references"):
        load(f"vars:\n  v0: x\n{doubling}data_dir: ${{vars.v40}}")
    aliases = "".join(f"  v{n + 1}: &v{n + 1} [*v{n}, *v{n}]\n" for n in range(40))
    with pytest.raises(UserError, match="fewer aliases"):
        load(f"vars:\n  v0: &v0 x\n{aliases}")


KEYS = ["lr", "job", "vars", "defaults", "epochs", "env", "set", "inputs"]
SYNTAX = [": ", "\n", "\n  ", "- ", "1", "${", "}", "[", "]", "{", "mul:", ",", "???", "~", "'"]


@given(st.lists(st.sampled_from(KEYS + SYNTAX), max_size=12))
def test_any_text_loads_or_is_a_mistake(tmp_path_factory, parts):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("".join(parts))
    try:
        assert load_recipe(str(path), {}).job.nodes >= 1
    except UserError as error:
        assert "any" in str(error)
