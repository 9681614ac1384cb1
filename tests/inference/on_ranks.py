"""Runs each command line of a JSON file on all ranks, and then on rank 0 alone, with one start of TensorFlow.

{} in a command stands for "shared" or "alone", and {rank} for the rank. Rank 0 writes {}/NUMBER.out and .err.
"""

import contextlib
import json
import sys
from pathlib import Path

from resnet import predict
from resnet.cli import flags
from resnet.comm import world
from resnet.config.predict import FeaturesConfig, PredictConfig
from resnet.errors import UserError

SETTINGS = {"predict": PredictConfig, "features": FeaturesConfig}
engines, start_engine = {}, predict._start_engine


def reused_engine(config, model, form, ranks):
    """Tracing the network anew for each command would take most of the test's time."""
    if (as_original := form.kind == "original") not in engines:
        engines[as_original] = start_engine(config, model, form, ranks)
    return engines[as_original]


def run(ranks, label):
    for number, (name, *words) in enumerate(json.loads(Path(sys.argv[1]).read_text())):
        settings = SETTINGS[name]
        given, arguments = flags.read_flags(settings, [word.format(label, rank=ranks.rank) for word in words], "")
        with contextlib.ExitStack() as stack:
            if ranks.is_root:
                Path(label).mkdir(exist_ok=True)
                file = stack.enter_context(Path(label, f"{number}.out").open("w"))
                stack.enter_context(contextlib.redirect_stdout(file))
                stack.enter_context(
                    contextlib.redirect_stderr(stack.enter_context(Path(label, f"{number}.err").open("w")))
                )
            try:
                predict.predict(flags.build(settings, given), arguments, ranks)
            except UserError as error:
                print(error)


predict._start_engine = reused_engine
everyone = world.join()
run(everyone, "shared")
if everyone.is_root:
    run(world.World(), "alone")
world.leave()
