"""Score batches of pictures in memory. usage: scores.py MODEL_DIR|FILE.onnx BATCH_SIZE STEPS"""

import os
import sys
from collections.abc import Callable

import numpy as np

import resnet


def scorer(model: str) -> Callable[[np.ndarray], object]:
    if not model.endswith(".onnx"):
        return resnet.load_model(model).scores
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options)
    return lambda pictures: session.run(["scores"], {"images": pictures})


def main(model: str, batch_size: str, steps: str) -> None:
    score, pictures = scorer(model), np.random.default_rng(0).integers(0, 256, (int(batch_size), 224, 224, 3), np.uint8)
    for number in range(1, int(steps) + 1):
        score(pictures)
        print(f"step {number}/{steps} done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
