"""Fit the statistics by which a model flags unfamiliar pictures, and their limit. Imports TensorFlow."""

import logging
from pathlib import Path

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.inference import ScoringSettings
from resnet.evaluation.cache import filling
from resnet.evaluation.cache.store import Places
from resnet.fitting.costs import UNCACHED_FOR_STATISTICS
from resnet.inference import scoring, splits, unfamiliar
from resnet.inference.engine import unfamiliar_scores
from resnet.inputs.selection import at_most
from resnet.model.pretrained import Pretrained
from resnet.model.unfamiliar import CENTRE, DIRECTIONS, DISTANCE, SCALE
from resnet.model.variables import Weights
from resnet.splits.cataloguing import catalog_of
from resnet.training.setup.features import speed_for

log = logging.getLogger(__name__)
_LEAST_PICTURES, _MOST_PICTURES, _FOLDS = 20, 1500, 5
_PICTURES_FOR_A_DIRECTION, _MOST_DIRECTIONS = 10, 64  # With more directions, one could be a single picture's.
_FLAGGED_SHARE = 0.01


def fit_unfamiliar(config: ScoringSettings, model: Pretrained, world: World) -> None:
    """All ranks call this. It uses the run's training and validation pictures, and none of their labels."""
    if model.unfamiliar:
        return
    top, saved = Path(config.model_dir), world.on_root(lambda: scoring.saved_settings(config.model_dir))
    found = [split for split in world.on_root(lambda: splits.train_and_val(config, saved)) if split]
    datasets = [
        at_most(scoring.open_split(config, saved, split, model.spec, world), saved.get(f"max_{split.name}_records"))
        for split in found
    ]
    first, speeds = (
        at_most(datasets[0], UNCACHED_FOR_STATISTICS),
        [speed_for(each.name, saved, config) for each in found],
    )
    is_cached = 2 * world.on_root(lambda: filling.count_cached(first, model.spec, model.weights, top, speeds[0])) > len(
        first
    )
    most = min(_MOST_PICTURES if is_cached else UNCACHED_FOR_STATISTICS, filling.most_records(model.spec, world))
    most, features, units = min(world.allgather(most)), list[np.ndarray](), []
    places, threads = Places(top, is_own_read_only=True), start_tensorflow(world).threads
    # Validation pictures come first: a fine-tuned backbone has drawn its training pictures together.
    for dataset, speed, share in zip(datasets[::-1], speeds[::-1], (2, 1)[-len(datasets) :], strict=True):
        sample = at_most(dataset, max((most - sum(map(len, features))) // share, 1))
        computed = filling.features_of(sample, model.spec, model.weights, world, threads, places, speed).features
        rows, catalog = computed.readable(), catalog_of(sample, world)
        features.append(computed.maps.mean(axis=(1, 2, 3), dtype=np.float32)[rows])
        units.append(catalog.rows["unit"][rows] if world.is_root else rows)

    def solve() -> None:
        if statistics := statistics_of(np.concatenate(features), np.concatenate(units)):
            unfamiliar.write(top, model, statistics)
        else:
            log.info("With under %d different pictures, the model cannot flag unfamiliar ones", _LEAST_PICTURES)

    world.on_root(solve)


def statistics_of(features: np.ndarray, units: np.ndarray) -> Weights | None:
    """The limit comes from cross-validation. Copies and groups, which share a unit, stay in one fold."""
    distinct = np.unique(features.round(3), axis=0, return_index=True)[1]
    features, (groups, group_of) = features[distinct], np.unique(units[distinct], return_inverse=True)
    if len(features) < _LEAST_PICTURES:
        return None
    folds = (group_of if len(groups) >= _FOLDS else np.arange(len(features))) % _FOLDS
    directions = min(len(features) // _PICTURES_FOR_A_DIRECTION, features.shape[1] // 4 + 1, _MOST_DIRECTIONS)
    scores = np.concatenate(
        [unfamiliar_scores(_gaussian(features[folds != f], directions), features[folds == f]) for f in range(_FOLDS)]
    )
    # The very highest score is often a stray picture's.
    place = max(int(_FLAGGED_SHARE * len(scores)), 2 if len(scores) >= 1 / _FLAGGED_SHARE else 1)
    limit = max(np.sort(scores)[-place], 1e-12)
    statistics = _gaussian(features, directions)
    statistics[f"{DISTANCE}/kernel"] /= limit
    return statistics


def _gaussian(features: np.ndarray, directions: int) -> Weights:
    deviation = features.std(axis=0)
    scale = 1 / (deviation + 0.1 * np.median(deviation) + 1e-12)
    vectors = features * scale
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    centre = vectors.mean(axis=0)
    vectors -= centre
    basis, variances = _principal(vectors, directions)
    total = float(np.square(vectors).sum(axis=1).mean())
    rest = max(total - variances.sum(), 1e-3 * total, 1e-20) / max(len(centre) - directions, 1)
    weights = np.append(np.full(len(centre), 1 / rest), 1 / np.maximum(variances, rest) - 1 / rest)
    statistics = {
        **{f"{SCALE}/gamma": scale, f"{CENTRE}/bias": -centre},
        **{f"{DIRECTIONS}/kernel": basis, f"{DIRECTIONS}/bias": np.zeros(directions)},
        **{f"{DISTANCE}/kernel": weights[:, None], f"{DISTANCE}/bias": np.zeros(1)},
    }
    return {name: np.ascontiguousarray(value, np.float32) for name, value in statistics.items()}


def _principal(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The main directions and their variances, by subspace iteration. A full SVD would take seconds."""
    basis = np.random.default_rng(0).standard_normal((vectors.shape[1], count), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(vectors.T @ (vectors @ basis))[0]
    _, lengths, turn = np.linalg.svd(vectors @ basis, full_matrices=False)
    return basis @ turn.T, lengths**2 / len(vectors)
