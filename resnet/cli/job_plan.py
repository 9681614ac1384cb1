"""For job scripts only: check the flags, and write JOB_DIR/plan.sh.

job_plan JOB_DIR DATA_DIR MODEL_DIR LOCAL_SCRATCH INPUTS [train flags]
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from resnet.cli import flags
from resnet.config.recipes import load_recipe
from resnet.config.train import TrainConfig
from resnet.errors import EXIT_MISTAKE, UserError
from resnet.files import write_atomically
from resnet.launch.plan import Plan, inputs_from_json


def _new_plan(argv: Sequence[str], data_dir: str, model_dir: str, inputs_json: str) -> Plan:
    settings, arguments = flags.read_flags(TrainConfig, argv, "usage: see resnet train --help", {"config": ""})
    flags.refuse_arguments(arguments)
    inputs = inputs_from_json(inputs_json)
    if name := settings.pop("config", None):
        recipe = load_recipe(name, settings)
        settings, inputs = recipe.settings, recipe.job.inputs
    settings = {"model_dir": model_dir} | settings | {"data_dir": settings.get("data_dir") or data_dir}
    if not settings["data_dir"]:
        raise UserError("no data is named; set DATA_DIR in config.sh, or give --data_dir")
    TrainConfig(**settings)
    return Plan(settings, inputs)


def main(job_dir: str, data_dir: str, model_dir: str, local_scratch: str, inputs_json: str, *argv: str) -> None:
    saved = Path(job_dir, "plan.json")
    if not saved.exists():
        _new_plan(argv, data_dir, model_dir, inputs_json).save(saved)
    write_atomically(Path(job_dir, "plan.sh"), Plan.load(saved).as_bash(Path(local_scratch)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UserError as error:
        print(f"resnet: error: {error}", file=sys.stderr)
        sys.exit(EXIT_MISTAKE)
