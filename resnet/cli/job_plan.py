"""For job scripts only: check the flags, and write the plan.

job_plan FILE DATA_DIR MODEL_DIR INPUTS [train flags]
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from resnet.cli import flags
from resnet.comm.world import say
from resnet.config.train import TrainConfig, load_recipe
from resnet.errors import EXIT_MISTAKE, UserError
from resnet.launch import shell
from resnet.launch.plan import JobPlan, inputs_from_json, refuse_secrets, secrets_of
from resnet.parts.plugins import copy_plugins
from resnet.version import stamp_job_copy


def _new_plan(argv: Sequence[str], data_dir: str, model_dir: str, inputs_json: str, code: Path) -> JobPlan:
    settings, arguments = flags.read_flags(TrainConfig, argv, "usage: see resnet train --help", {"config": ""})
    flags.refuse_arguments(arguments)
    inputs = inputs_from_json(inputs_json)
    if name := settings.pop("config", None):
        recipe = load_recipe(name, settings)
        settings, inputs = recipe.settings, recipe.job.inputs
    settings = {"model_dir": model_dir} | settings | {"data_dir": settings.get("data_dir") or data_dir}
    if not settings["data_dir"]:
        raise UserError("no data is named; set DATA_DIR in config.sh, or give --data_dir")
    if plugins := TrainConfig(**settings).plugins:
        settings["plugins"] = copy_plugins(plugins, code)
    refuse_secrets(settings)
    return JobPlan(settings, inputs)


def main(file: str, data_dir: str, model_dir: str, inputs_json: str, *argv: str) -> None:
    stamp_job_copy()
    inherited = set(os.environ)
    plan = _new_plan(argv, data_dir, model_dir, inputs_json, Path(file).with_name("code"))
    # The signatures of a recipe that was read only now, and not by `resnet submit`, have to outlive this process.
    if secrets := {name: value for name, value in secrets_of(plan.inputs).items() if name not in inherited}:
        private = Path(file).with_name("secrets")
        private.touch(0o600)
        private.write_bytes(os.fsencode("".join(f"export {name}={shell.quote(secrets[name])}\n" for name in secrets)))
    plan.save(Path(file))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UserError as error:
        say(f"error: {error}")
        sys.exit(EXIT_MISTAKE)
