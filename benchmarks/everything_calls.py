"""Our Python calls, for everything.py. usage, in an input's folder: everything_calls.py LABELS.csv CALL...

peer_models.py times its own calls with `print_times`, in a Python that lacks this package.
"""

import gc
import json
import statistics
import sys
import tempfile
import timeit
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

EXPLAINED = 4  # Heat maps are for looking at, so nobody draws them for a whole set.
_LEAST_SECONDS, _MOST_ROUNDS = 0.7, 50


def print_times(calls: Mapping[str, Callable[[], object]], chosen: Sequence[str]) -> None:
    """Print a line of JSON for each call that succeeds. A short call is repeated, and its median counts."""
    for name in chosen:
        seconds: list[float] = []
        try:
            while sum(seconds) < _LEAST_SECONDS and len(seconds) < _MOST_ROUNDS:
                seconds.append(timeit.timeit(calls[name], gc.enable, number=1))
        except Exception:
            traceback.print_exc()
        else:
            print(json.dumps({name: statistics.median(seconds)}), flush=True)


def main(labels: str, *chosen: str) -> None:
    import numpy as np
    import pandas as pd
    from PIL import Image

    import resnet

    given, table = json.loads(Path("input.json").read_text()), pd.read_csv(labels)
    paths, batch = [f"pictures/{name}" for name in table["image"]], given["batch"]
    model, opened = resnet.load_model("run"), Image.open(paths[0]).convert("RGB")
    fitting = np.asarray(opened.resize((given["size"], given["size"])))
    model.scores(fitting)
    reading: dict[str, Any] = {"images": "pictures", "tag_separator": "space"}

    def fresh() -> str:
        return tempfile.mkdtemp(dir=".")

    def flags_of(command: str) -> dict[str, Any]:
        return json.loads(Path(f"{command}.json").read_text()) | {"model_dir": fresh()}

    calls: dict[str, Callable[[], object]] = {
        "load_model": lambda: resnet.load_model("run").scores(fitting),
        "list_images": lambda: resnet.list_images("pictures"),
        "Model.scores": lambda: model.scores(paths, batch_size=batch),
        "Model.scores, Pillow image": lambda: model.scores(opened),
        "Model.scores, array": lambda: model.scores(fitting),
        "Model.predict": lambda: model.predict(paths, batch_size=batch),
        "Model.features": lambda: model.features(paths, batch_size=batch),
        "Model.explain": lambda: model.explain(paths[:EXPLAINED], top_k=1),
        "Model.evaluate": lambda: model.evaluate(table, batch_size=batch, keep_copies=True, **reading),
        "Model.export": lambda: model.export(f"{fresh()}/model.onnx"),
        "resnet.fit": lambda: resnet.fit(**flags_of("fit")),
        "resnet.train": lambda: resnet.train(resnet.TrainConfig(**flags_of("train"))),
    }
    print_times(calls, chosen)


if __name__ == "__main__":
    main(*sys.argv[1:])
