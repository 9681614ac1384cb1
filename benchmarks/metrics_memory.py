"""Peak memory and processor time of scoring, by default at the size of ML-Images' validation set.

Usage: python benchmarks/metrics_memory.py [IMAGES [CLASSES]]
"""

import resource
import sys
import time

import numpy as np

from resnet.comm.world import World
from resnet.evaluation import Scorer

BATCH, LABELS_PER_IMAGE = 32, 9


def main(images: int = 88_739, classes: int = 11_166) -> None:
    generator, scorer = np.random.default_rng(0), Scorer(classes, "sigmoid")
    seconds = 0.0
    for start in range(0, images, BATCH):
        labels = np.zeros((min(BATCH, images - start), classes), np.float32)
        np.put_along_axis(labels, generator.integers(0, classes, (len(labels), LABELS_PER_IMAGE)), 1, axis=1)
        logits = generator.random(labels.shape, np.float32) + labels / 2 - 1
        before = time.process_time()
        scorer.add(logits, labels)
        seconds += time.process_time() - before
    before = time.process_time()
    summary = scorer.finish(World()).summary
    seconds += time.process_time() - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{images:,} images x {classes:,} classes: {peak:.0f} MiB at the peak, {seconds:.1f} CPU-seconds")
    print(f"mAP {summary['mAP']:.4f}; half of the positives lead all negatives, so expect about 0.5")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
