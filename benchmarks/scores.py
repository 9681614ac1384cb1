"""Score one batch in memory, again and again. usage: scores.py MODEL_DIR|FILE.onnx PRECISION STEPS PICTURE..."""

import os
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image

import resnet


def scorer(model: str, precision: str) -> Callable[[np.ndarray], object]:
    if not model.endswith(".onnx"):
        return resnet.load_model(model, precision=precision).scores
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options)
    return lambda pictures: session.run(["scores"], {"images": pictures})


def main(model: str, precision: str, steps: str, *paths: str) -> None:
    pictures = np.array([np.asarray(Image.open(path).convert("RGB").resize((224, 224))) for path in paths])
    score = scorer(model, precision)
    for number in range(1, int(steps) + 1):
        score(pictures)
        print(f"step {number}/{steps} done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
