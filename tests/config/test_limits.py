"""Settings files that are too large, too deep or too tangled, and ones read in an ASCII locale."""

import io
import json
import os
import subprocess

import pytest
from PIL import Image

from resnet.cli.flagfile import MAX_BYTES, expand
from resnet.cli.main import print_any_text
from resnet.cli.train import read_config
from resnet.config.train import load_recipe
from resnet.errors import UserError
from resnet.launch.plan import inputs_from_json
from resnet.launch.supervisor.layout import parse_host_file
from tests.support import run_resnet

ASCII = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def doubling(form, levels=19, first="x" * 10):
    lines = (f"  v{n + 1}: {form.replace('N', str(n))}\n" for n in range(levels))
    return f"vars:\n  v: v\n  v0: {first}\n{''.join(lines)}job: {{scheduler_args: '${{vars.v{levels}}}'}}"


TOO_MUCH = {
    "deep lists": ("vars: " + "[" * 250 + "]" * 250, "nested over 20 deep"),
    "deep sections": ("vars: " + "{a: " * 250 + "}" * 250, "nested over 20 deep"),
    "unclosed lists": ("vars: " + "[" * 200_000, "nested over 20 deep"),
    "deep by aliases": ("vars: [&v0 x, " + "".join(f"&v{n + 1} [*v{n}], " for n in range(99)) + "]", "over 20 deep"),
    "aliased text": (f"vars: [&a {'x' * 200_000}, {'*a,' * 9000}]", "1 MiB of text"),
    "aliased keys": (f"vars: [&a {'x' * 200_000}, {'{*a : 1},' * 9}]", "1 MiB of text"),
    "merged text": (f"vars: [&a {{k: {'x' * 200_000}}}, {'{<<: *a},' * 9}]", "1 MiB of text"),
    "included text": ("defaults: [" + "large, " * 9 + "]", "1 MiB of text"),
    "repeated text": (f"vars: {{a: {'x' * 200_000}}}\ndata_dir: {'${vars.a}' * 900}", "1 MiB of text"),
    "relative": (doubling("${.vN}${.vN}"), "1 MiB of text"),
    "in brackets": (doubling("${vars[vN]}${vars[vN]}"), "1 MiB of text"),
    "computed": (doubling("${oc.select:vars.${vars.v}N}${oc.select:vars.vN}"), "1 MiB of text"),
    "lists": (doubling("['${vars.vN}', '${vars.vN}']", first="[]"), "2,000 references"),
    "a chain": (doubling("${vars.vN}", 300), "over 20 references in a row"),
    "a long formula": ("lr: ${mul:" + "1," * 100_000 + "1}", "over 16 KiB"),
    "a deep formula": ("lr: " + "${mul:1," * 1000 + "1" + "}" * 1000, "lr: cannot resolve"),
    "a section as text": ("vars: {a: b}\ndata_dir: x${vars}", "cannot be part of a text"),
    "a zero byte": ('data_dir: "C:\\0"', "single quotes"),
    "no character": ('data_dir: "\\ud800"', "UTF-8"),
}


@pytest.mark.parametrize(("text", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_recipe_past_a_limit_is_refused_in_a_line(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    (tmp_path / "large.yaml").write_text(f"vars: {{a: {'x' * 200_000}}}")
    with pytest.raises(UserError, match=message) as caught:
        load_recipe("mine", {}).job  # noqa: B018
    assert ".yaml" in str(caught.value) and len(str(caught.value)) < 500


def test_every_form_of_reference_resolves(tmp_path):
    (tmp_path / "mine.yaml").write_text("""
vars: {size: small, small: {rate: 0.5}, chosen: "${vars.${vars.size}}", words: [a, "${.0}b", "${..size}"], none: ~}
lr: ${vars.chosen.rate}
data_dir: ${vars.words[1]}/${oc.select:vars.other,c}
log_dir: ${vars.none}
job: {scheduler_args: "${vars.words}"}
""")
    recipe = load_recipe("mine", {})
    assert recipe.settings == {"lr": 0.5, "data_dir": "ab/c", "log_dir": None}
    assert recipe.job.scheduler_args == ("a", "ab", "small")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_flagfile_as_people_save_it(tmp_path, encoding):
    text = "--data_dir=café \r\n\r\n  # a note\r\n// another\r\n  --flagfile=more\r\n--lr\r\n2"
    (tmp_path / "flags").write_text(text, encoding)
    (tmp_path / "more").write_text("--lr=1\n--width=3\n--flagfile=flags\n")
    (tmp_path / "empty").touch()
    config = read_config(["--flagfile", "flags", "--flagfile=", "-flagfile=empty"])
    assert (config.data_dir, config.lr, config.width) == ("café", 2, 3)
    assert expand(["--", "--flagfile=flags"]) == ["--", "--flagfile=flags"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (MAX_BYTES // 2) + "\n--flagfile=./flags", "1 MiB of flags"),
        ("--flagfile=empty\n" * 100, "over 100 files"),
        ("--" + "x" * 5000, "unknown flag --xxx"),
        ("--lr=1\n--data_dir=\0", "not a text file"),
        ("--flagfile", "needs a file"),
    ],
    ids=["bytes", "files", "name", "binary", "no file"],
)
def test_a_flagfile_past_a_limit_is_refused_in_a_line(tmp_path, text, message):
    (tmp_path / "flags").write_text(text)
    (tmp_path / "empty").touch()
    with pytest.raises(UserError, match=message) as caught:
        read_config(["--flagfile=flags"])
    assert len(str(caught.value)) < 200


def test_a_huge_flagfile_is_not_read(tmp_path):
    with (tmp_path / "flags").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(UserError, match="--flagfile=flags: it is over 1 MiB"):
        read_config(["--flagfile=flags"])


def test_an_endless_flagfile_and_a_deep_site_file_are_refused(tmp_path):
    with pytest.raises(UserError, match="--flagfile=/dev/zero: it is over 1 MiB"):
        read_config(["--flagfile=/dev/zero"])
    (tmp_path / "site.yaml").write_text("job: " + "{a: " * 250 + "}" * 250)
    with pytest.raises(UserError, match="site.yaml is nested over 20 deep"):
        load_recipe("ml-images", {}, "site.yaml")


def test_deep_inputs_and_a_huge_host_file_are_refused():
    for depth in (300, 900, 100_000):
        with pytest.raises(UserError):
            inputs_from_json('[{"destination": "d", "source": ' + "[" * depth + "]" * depth + "}]")
    with pytest.raises(UserError, match="over 4 MiB"):
        parse_host_file(b"node\n" * 900_000, "hosts")


def test_accents_survive_an_ascii_locale(tmp_path):
    (here := tmp_path / "été").mkdir()
    job = {"scheduler": "slurm", "name": "né", "inputs": [{"source": "/données", "destination": "é"}]}
    (here / "père.yaml").write_text(json.dumps({"data_dir": "/数据/é", "job": job}, ensure_ascii=False), "utf-8")
    (here / "mine.yaml").write_text("defaults: [père]\nlog_dir: ${model_dir}/ü", "utf-8")
    (here / "flags").write_text("--model_dir=/modèle", "utf-8")
    arguments = ("submit", "mine.yaml", "--flagfile=flags", "--pretrain_ckpt=/poids/à", "--dry_run")
    script = run_resnet(*arguments, env=ASCII, cwd=here).stdout.partition("--config=")[2].removesuffix("JOB\n")
    words = subprocess.run(["bash", "-c", f"printf '%s\\n' {script}"], capture_output=True, check=True).stdout
    paths = {"--data_dir=/数据/é", "--log_dir=/modèle/ü", "--model_dir=/modèle", "--pretrain_ckpt=/poids/à"}
    assert set(os.fsdecode(words).split()) == paths


def test_a_list_finds_accented_pictures_in_an_ascii_locale(tmp_path):
    for name, colour in (("é.png", "red"), ("猫.png", "blue")):
        Image.new("RGB", (9, 9), colour).save(tmp_path / name)
    (tmp_path / "list.csv").write_text("image,labels\né.png,café\n猫.png,thé\n", "utf-8")
    done = run_resnet("data", "build", "--list=list.csv", "--images=.", "--output=réc", env=ASCII)
    assert "2 written" in done.stdout + done.stderr and "réc" in done.stdout + done.stderr


@pytest.mark.parametrize(("encoding", "printed"), [("utf-8", "é猫".encode()), ("latin-1", b"\xe9\\u732b")])
def test_any_text_can_be_printed(monkeypatch, encoding, printed):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding))
    print_any_text()
    print("é猫", os.fsdecode(b"old-\xe9"), flush=True)
    assert stdout.buffer.getvalue().startswith(printed + b" old-")
