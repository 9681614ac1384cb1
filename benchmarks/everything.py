"""Time every command and Python call on four inputs, each beside the plain script that a user would write.

It prints a Markdown table, and ends with status 1 if a row failed. docs/speed.md has the method.
"""

import argparse
import contextlib
import fnmatch
import functools
import gzip
import http.server
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from contenders import HERE, torch_settings
from data_build import timed
from everything_calls import EXPLAINED
from everything_inputs import Input, inputs, write_input

from resnet.parts.heads.kernel import LEAST_PROTOTYPES

ALL = ("one", "many", "large", "classes")
# Each row has its inputs. To save minutes, a long cell is left out if another runs the same code on that input.
COMMANDS = {
    "data download": ("one", "many", "large"),
    "data build": ALL,
    "data convert": ("one", "many", "large"),
    "data verify": ALL,
    "data stats": ALL,
    "stage": ("one", "many", "large"),
    "train": ALL,
    "fit": ALL,
    "fit from names, then predict": ("one",),
    "evaluate": ALL,
    "predict": ALL,
    "features": ("one", "large"),
    "explain": ("one", "large", "classes"),
    "report": ("one", "large", "classes"),
    "review": ALL,
    "compare": ("one", "classes"),
    "export to ONNX": ("one", "classes"),
    "export to SavedModel": ("one",),
    "export to LiteRT": ("one",),
    "export to PyTorch": ("one",),
    "submit --dry_run": ("one",),
    "doctor": ("one",),
}
CALLS = {
    "load_model": ("one", "classes"),
    "list_images": ("many",),
    "Model.scores": ("one", "large", "classes"),
    "Model.scores, Pillow image": ("one", "large"),
    "Model.scores, array": ("one", "classes"),
    "Model.predict": ALL,
    "Model.features": ("one", "large"),
    "Model.explain": ("one", "large", "classes"),
    "Model.evaluate": ("one", "large"),
    "Model.export": ("one",),
    "resnet.fit": ("one",),
    "resnet.train": ("one",),
}
_WEIGHTS, _DOWNLOADED_SHARE = "hf:timm/resnet18.a1_in1k", 10
Command = Sequence[object]


class Failed(Exception):
    pass


class Job(NamedTuple):
    ours: Sequence[Command]  # They are run in turn, and timed together.
    script: Command = ()
    needs: Sequence[Callable[[], object]] = ()  # These are not timed.


@dataclass
class Bench:
    """The rows of one input. Every process runs in the input's folder."""

    given: Input
    folder: Path
    torch_python: str
    address: str

    def __post_init__(self) -> None:
        self._seconds: dict[str, tuple[float, float | None]] = {}
        self._labels = "first.csv" if self.given.name == "one" else "labels.csv"
        for name, flags in self._settings().items():
            (self.folder / f"{name}.json").write_text(json.dumps(flags))

    def command(self, name: str) -> tuple[float, float | None]:
        """Our seconds and the script's. Later rows use what `data build` and `train` wrote, so each runs once."""
        if name not in self._seconds:
            job = self._jobs()[name]
            for step in job.needs:
                step()
            ours, _ = timed(lambda: [self._run([sys.executable, "-m", "resnet", *each]) for each in job.ours])
            self._seconds[name] = ours, timed(lambda: self._run(job.script))[0] if job.script else None
        return self._seconds[name]

    def calls(self, names: Sequence[str]) -> list[dict[str, float]]:
        """Our seconds and the script's, by name. A call that failed is missing."""
        self.command("train")
        sides = [sys.executable, HERE / "everything_calls.py"], [self.torch_python, HERE / "peer_models.py", "calls"]
        found = []
        for side in sides:
            done = self._run([*side, self._labels, *names])
            lines = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"'))
            found.append({name: seconds for line in lines for name, seconds in line.items()})
            if not found[-1].keys() >= set(names):
                print(done.stderr, file=sys.stderr)
        return found

    def _settings(self) -> dict[str, dict[str, Any]]:
        """The flags of `train` and `fit`, which the Python calls take too. They ask for what the scripts do."""
        given = self.given
        seeing = {"image_size": given.size, "view": "squash", "interpolation": "bicubic"}
        small = {"architecture": "v1.5", "resnet_size": 18, "width": 8}
        steps = {"batch_size": given.batch, "max_iter": math.ceil(given.pictures / given.batch), "recompute_bn": 0}
        learning = {"optimizer": "adamw", "lr": 1e-4, "loss": "bce", "rotate": False, "color_jitter": False}
        start = small if given.is_small else {"pretrain_ckpt": _WEIGHTS}
        frozen: dict[str, Any] = {"pretrain_ckpt": _WEIGHTS, "freeze_stages": "all", "eval_flips": "none"}
        if given.is_small:  # That backbone has seen these pictures, and the head is the smallest that `fit` makes.
            frozen |= {"pretrain_ckpt": "run", "keep_copies": True, "prototypes": LEAST_PROTOTYPES}
        return {
            "train": {"data_dir": "records", **start, **seeing, **steps, **learning},
            "fit": {"list": "labels.csv", "images": "pictures", "dictionary": "names.txt", **frozen, **seeing},
        }

    def _jobs(self) -> dict[str, Job]:
        is_one, labels, settings = self.given.name == "one", self._labels, self._settings()
        records = "first" if is_one else "records"
        model, batch = "--model_dir=run", f"--batch_size={self.given.batch}"
        pictures = "pictures/0.jpg" if is_one else "pictures"
        explained = [f"pictures/{number}.jpg" for number in range(1 if is_one else EXPLAINED)]
        scored = model, batch, f"--data_dir={records}", "--keep_copies"
        built, trained = (functools.partial(self.command, name) for name in ("data build", "train"))

        def data(*arguments: str) -> Command:
            return sys.executable, HERE / "peer_data.py", *arguments

        def torch(job: str, table: str = labels) -> Command:
            return self.torch_python, HERE / "peer_models.py", job, table

        def on_model(ours: Command, job: str = "", table: str = labels) -> Job:
            return Job([ours], torch(job, table) if job else (), [trained])

        download = "data", "download", "--url_list=urls.txt", "--im_list=list.txt", "--save_dir=downloaded"
        return {
            "data download": Job([download], data("download", "urls.txt"), [self._write_urls]),
            "data build": Job([_build(labels, records)], data("build", labels)),
            "data convert": Job(
                [("data", "convert", "packed", "--output=unpacked")],
                data("convert", "packed"),
                [built, functools.partial(self._pack, records)],
            ),
            "data verify": Job([("data", "verify", records)], data("verify", records), [built]),
            "data stats": Job([("data", "stats", records)], data("stats", records), [built]),
            "stage": Job([("stage", f"--source={records}", "--destination=staged")], data("stage", records), [built]),
            "train": Job(
                [("train", model, *_flags(settings["train"]))], torch("train", "labels.csv"), [built, self._build_all]
            ),
            "fit": on_model(("fit", "--model_dir=fitted", *_flags(settings["fit"])), "fit", "labels.csv"),
            "fit from names, then predict": Job(
                [("fit", "--dictionary=names.txt", "--model_dir=named"), ("predict", "--model_dir=named", pictures)],
                torch("zero_shot"),
            ),
            "evaluate": on_model(("evaluate", *scored, "--scores=none"), "evaluate"),
            "predict": on_model(("predict", model, batch, pictures, "--output=predicted.csv"), "predict"),
            "features": on_model(("features", model, batch, pictures, "--output=features.npy"), "features"),
            "explain": on_model(("explain", model, *explained, "--top_k=1", "--output=explained"), "explain"),
            "report": on_model(("report", *scored), "report"),
            "review": on_model(("review", model), "review", "labels.csv"),
            "compare": Job(
                [("compare", "run", "other")],
                data("compare", "run", "other"),
                [trained, lambda: shutil.copytree(self.folder / "run", self.folder / "other")],
            ),
            "export to ONNX": on_model(("export", model, "--output=model.onnx"), "export"),
            "export to SavedModel": on_model(("export", model, "--output=saved")),
            "export to LiteRT": on_model(("export", model, "--output=model.tflite")),
            "export to PyTorch": on_model(("export", model, "--output=timm", "--format=torch")),
            "submit --dry_run": Job([("submit", "ml-images", "--job.scheduler=slurm", "--dry_run", "--data_dir=.")]),
            "doctor": Job([("doctor",)]),
        }

    def _build_all(self) -> None:
        if self.given.name == "one":
            self._run([sys.executable, "-m", "resnet", *_build("labels.csv", "records")])

    def _write_urls(self) -> None:
        urls = (f"{self.address}/{self.given.name}/pictures/{n}.jpg\t0:1\n" for n in range(_downloads(self.given)))
        (self.folder / "urls.txt").write_text("".join(urls))

    def _pack(self, records: str) -> None:
        (self.folder / "packed").mkdir()
        for path in (self.folder / records).rglob("*.tfrecords"):
            (self.folder / "packed" / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))

    def _run(self, command: Command) -> subprocess.CompletedProcess[str]:
        """No row finds the features of an earlier one in the cache."""
        words = list(map(str, command))
        settings = {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
        settings["RESNET_CACHE_DIR"] = tempfile.mkdtemp(dir=self.folder)
        settings |= torch_settings("lo") if HERE / "peer_models.py" in command else {}
        done = subprocess.run(words, cwd=self.folder, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode:
            raise Failed(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        return done


def _build(labels: str, output: str) -> Command:
    return "data", "build", f"--list={labels}", "--images=pictures", "--dictionary=names.txt", f"--output={output}"


def _flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def _downloads(given: Input) -> int:
    """The server shares the cores, and all small pictures would take it minutes."""
    return 1 if given.name == "one" else given.pictures // (_DOWNLOADED_SHARE if given.is_small else 1)


class _Quiet(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=str(folder))) as server:
        server.socket.listen(64)  # Beyond the usual five, a waiting client loses a second.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cell(ours: float, script: float | None) -> str:
    def shown(value: float) -> str:
        return f"{value:.{max(0, 1 - math.floor(math.log10(value)))}f}"

    return shown(ours) if script is None else f"{shown(ours)} / {shown(script)} = **{ours / script:.2f}**"


def measure(bench: Bench, commands: Sequence[str], calls: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each row's name and its cell."""
    for name in commands:
        try:
            yield name, cell(*bench.command(name))
        except Failed as error:
            print(error, file=sys.stderr)
            yield name, "FAILED"
    try:
        ours, script = bench.calls(calls) if calls else ({}, {})
    except Failed as error:
        print(error, file=sys.stderr)
        ours = script = {}
    for name in calls:
        yield name, cell(ours[name], script[name]) if name in ours and name in script else "FAILED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], help="rows, such as predict, 'data *' or 'Model.*'")
    parser.add_argument("--inputs", nargs="+", choices=ALL, default=ALL)
    parser.add_argument(
        "--scale", type=float, default=1, help="the share of the many and of the large pictures to take"
    )
    parser.add_argument("--photos", type=Path, default=Path(os.getenv("RESNET_TEST_DATA", ""), "voc-coco-fullsize"))
    parser.add_argument("--torch_python", default=sys.executable, help="a Python with the scripts' packages")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the inputs and all results")
    options = parser.parse_args()
    if not (photos := sorted(options.photos.rglob("*.jpg"))):
        parser.error(f"no JPEG files in {options.photos}; see --photos")
    for pattern in options.only:
        if not fnmatch.filter(COMMANDS | CALLS, pattern):
            parser.error(f"no row is named {pattern!r}; the rows are {'; '.join(COMMANDS | CALLS)}")
    rows = [name for name in COMMANDS | CALLS if any(fnmatch.fnmatch(name, each) for each in options.only)]
    columns = [each for each in inputs(options.scale) if each.name in options.inputs]

    cells: dict[tuple[str, str], str] = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(work := (options.keep or Path(scratch)).absolute()) as address,
    ):
        for given in columns:
            commands, calls = (
                [name for name in rows if given.name in kind.get(name, ())] for kind in (COMMANDS, CALLS)
            )
            if not commands + calls:
                continue
            write_input(given, photos, work / given.name)
            bench = Bench(given, work / given.name, options.torch_python, address)
            for name, text in measure(bench, commands, calls):
                cells[name, given.name] = text
                print(f"{given.title}, {name}: {text}", file=sys.stderr, flush=True)

    print("| Seconds: ours / the script's = ratio |", " | ".join(each.title for each in columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for name in rows:
        print(f"| {name} |", " | ".join(cells.get((name, each.name), "") for each in columns), "|")
    sys.exit("FAILED" in cells.values())


if __name__ == "__main__":
    main()
