import dataclasses
import logging
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import TrainConfig, UserError
from resnet.cli.main import COMMANDS
from resnet.cli.train import read_config
from resnet.config.declare import declarations
from resnet.config.durations import parse_seconds
from tests.support import ROOT, run


@pytest.fixture
def without_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    return {"PYTHONPATH": tmp_path}


def test_absl_conventions(tmp_path):
    (tmp_path / "flags").write_text("# a comment\n--lr=0.5\n--batch_size=7\n")
    config = read_config(
        ["--lr=9", f"--flagfile={tmp_path / 'flags'}", "--batch_size", "3", "--norotate", "--sync_bn=TRUE"]
    )
    assert (config.lr, config.batch_size, config.rotate, config.sync_bn) == (0.5, 3, False, True)


def test_the_last_value_wins_across_aliases():
    assert read_config(["--max_iter=5", "--epochs=2.5"]).max_iter == "2.5epochs"
    assert read_config(["--epochs=2.5", "--max_iter=5"]).max_iter == 5
    config = read_config(["--weight_decay_rate=0.5", "--batch_norm_elipson=0.25"])
    assert (config.weight_decay, config.batch_norm_epsilon) == (0.5, 0.25)


def test_the_python_config_takes_every_flags_name():
    given = {"config": "ml-images", "epochs": 3, "warmup_epochs": 0.5, "backbone": "v1.5", "with_bbox": 1, "lr": 0.5}
    config = TrainConfig(**given)
    assert config == read_config([f"--{name}={value}" for name, value in given.items()])
    assert (config.max_iter, config.warmup, config.architecture, config.batch_size) == (
        "3epochs",
        "0.5epochs",
        "v1.5",
        4,
    )
    assert dataclasses.replace(config, lr=1).max_iter == "3epochs"
    with pytest.raises(UserError, match="epochs and max_iter are the same setting"):
        TrainConfig(epochs=3, max_iter=5)
    with pytest.raises(TypeError, match="epoch"):
        TrainConfig(epoch=3)


def test_a_flag_without_meaning_here_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("resnet"), "propagate", True)
    caplog.set_level(logging.INFO, "resnet")
    assert read_config([f"--{name}=1" for name in TrainConfig.IGNORED]) == TrainConfig()
    assert len(caplog.records) == len(TrainConfig.IGNORED)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--bach_size=4", "unknown flag --bach_size; did you mean --batch_size?"),
        ("--data_format=NCWH", "did you mean NCHW?"),
        ("--optimizer=adam", "did you mean adamw?"),
        ("--resnet_size=100", "use one of 18, 34"),
        ("--batch_size=0", "at least 1"),
        ("--lr=nan", "finite number"),
        ("--max_iter=3days", "2.5epochs"),
        ("--flagfile=/no/such/file", "/no/such/file"),
        ("False", "--name=value"),
    ],
)
def test_a_mistake_gets_one_line_before_tensorflow_loads(flag, message, without_tensorflow):
    [line] = run([sys.executable, ROOT / "train.py", flag], status=2, env=without_tensorflow).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_tensorflow(command, without_tensorflow):
    assert "usage" in run([sys.executable, "-m", "resnet", *command.split(), "--help"], env=without_tensorflow).stdout


@given(st.sampled_from(sorted(declarations(TrainConfig))), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_text_is_accepted_or_refused_as_a_mistake(name, text):
    try:
        config = read_config([f"--{name}={text}"])
    except UserError as error:
        assert f"--{name}" in str(error)
    else:
        assert TrainConfig(**vars(config)) == config


def test_a_home_folder_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert read_config(["--model_dir=~/run"]).model_dir == "/home/me/run"


def test_times():
    assert [parse_seconds(text) for text in ("90", "1.5m", "2h", "1:00:05", "1-00:00:00")] == [
        90,
        90,
        7200,
        3605,
        86400,
    ]
    with pytest.raises(ValueError, match="HH:MM:SS"):
        parse_seconds("10:30")
