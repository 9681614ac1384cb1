"""Each tracker runs this process, as `tracker_client.py NAME MODEL_DIR`.

Reads JSON lines (the settings, then metrics) and answers with one line for each problem.
"""

import contextlib
import json
import os
import re
import signal
import sys
import time
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Log = Callable[[int, dict[str, float]], None]


@contextlib.contextmanager
def _mlflow(model_dir: Path, settings: dict[str, Any]) -> Iterator[Log]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # The file store needs no server and no database lock, which network file systems lack.
    address = urllib.parse.urlsplit(os.environ.get("MLFLOW_TRACKING_URI") or (model_dir / "mlruns").as_uri())
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag
    from mlflow.exceptions import MlflowException

    if address.scheme in ("", "file"):
        store = Path(urllib.request.url2pathname(address.path)).resolve()
        MlflowClient(store.as_uri()).search_experiments(max_results=1)  # This makes the store if it is new.
        # MLflow finds no run whose path has a folder named "artifacts", so it is given a relative path.
        os.chdir(store)
        os.environ["MLFLOW_TRACKING_URI"] = "."
    client = MlflowClient()

    def create_run() -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "resnet-horovod")
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        return client.create_run(experiment_id, run_name=_run_name(model_dir)).info.run_id

    def log(step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step) for name, value in values.items()]
        client.log_batch(run, metrics)

    def is_active(run: str) -> bool:
        """A resumed run may find its MLflow run deleted, or log to another server."""
        try:
            return bool(client.get_run(run).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    id_file = model_dir / "mlflow-run-id"
    if not is_active(run := _remembered(id_file, create_run)):
        id_file.unlink()
        run = _remembered(id_file, create_run)
    client.update_run(run, status="RUNNING")
    known = client.get_run(run).data.params
    texts = {name: str(value) for name, value in settings.items()}
    # MLflow refuses to change a parameter, so what a resume changed becomes a tag.
    changed = [RunTag(f"resumed.{name}", text) for name, text in texts.items() if known.get(name, text) != text]
    client.log_batch(run, params=[Param(name, text) for name, text in texts.items() if name not in known], tags=changed)
    yield log
    client.set_terminated(run)


@contextlib.contextmanager
def _wandb(model_dir: Path, settings: dict[str, Any]) -> Iterator[Log]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    run = wandb.init(
        id=_remembered(model_dir / "wandb-run-id", lambda: uuid.uuid4().hex[:16]),
        resume="allow",
        project=os.environ.get("WANDB_PROJECT", "resnet-horovod"),
        name=os.environ.get("WANDB_NAME", _run_name(model_dir)),
        dir=os.environ.get("WANDB_DIR", model_dir),
        config=settings,
        settings=wandb.Settings(console="off", disable_git=True, save_code=False, x_disable_meta=True),
    )
    # W&B drops a step of its own that goes backwards, as ours does after a crash.
    run.define_metric("*", step_metric="step")
    yield lambda step, values: run.log({**values, "step": step})
    run.finish()


def _run_name(model_dir: Path) -> str:
    return "/".join(model_dir.parts[-2:])


def _remembered(file: Path, create: Callable[[], str]) -> str:
    if not (file.exists() and file.read_text().strip()):
        file.write_text(create() + "\n")
    return file.read_text().strip()


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError):
            numbers[name] = float(value)
    return numbers


def main(name: str, model_dir: str) -> None:
    # A scheduler signals every process of a job; this one ends when the trainer closes its input.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    problems = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    @contextlib.contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(type(error).__name__ + ":", *str(error).split()[:60], file=problems, flush=True)

    messages = map(json.loads, sys.stdin)
    client = {"mlflow": _mlflow, "wandb": _wandb}[name]
    with reporting(), client(Path(model_dir).resolve(), next(messages)) as log:
        for message in messages:
            with reporting():
                log(int(message["step"]), _numbers(message["values"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
