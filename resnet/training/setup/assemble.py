"""Build the loop and its components from a resolved run. This imports TensorFlow, so start that first."""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resnet.comm.collectives import connect
from resnet.comm.memory import spare_on_host
from resnet.comm.runtime import Runtime
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
from resnet.config.recipes import SHIPPED
from resnet.config.resolved import Run
from resnet.config.train import load_recipe
from resnet.inputs.pipeline import Sampler, create_loader
from resnet.inputs.sampling import Order
from resnet.model.architectures import describe_network
from resnet.model.backend import uses_cpu_kernels
from resnet.model.kernels import library
from resnet.records import Dataset
from resnet.training.callbacks import Callbacks
from resnet.training.evaluator import Evaluator
from resnet.training.loop import Loop
from resnet.training.reporting import RunLogger
from resnet.training.reporting.profiling import Profiler
from resnet.training.reporting.reporter import Reporter
from resnet.training.saver import CheckpointSaver
from resnet.training.setup.features import prepare_features
from resnet.training.setup.interrupts import InterruptibleWorld
from resnet.training.setup.start import Start
from resnet.training.stopping import STOP_FILE, StopRequests
from resnet.training.trainer import Trainer
from resnet.training.update import footprint
from resnet.training.update.compile_cache import CompileCache

log = logging.getLogger(__name__)


def assemble(
    start: Start,
    world: World,
    runtime: Runtime,
    datasets: Mapping[str, Dataset],
    order: Order,
    callbacks: Callbacks,
    signalled: threading.Event,
    watchdog: Watchdog,
    stack: contextlib.ExitStack,
) -> Loop:
    def closing(component: Any) -> Any:
        return stack.enter_context(contextlib.closing(component))

    run, state, settings = start.run, start.state, start.run.settings
    collectives = connect(world, settings.comm, waits_often=settings.sync_bn or runtime.gpu is not None)
    _describe(run, world, runtime, collectives.description, datasets)
    world.together(lambda: footprint.check(run, runtime.gpu_memory))
    if uses_cpu_kernels(run):
        kernels = world.together(lambda: library.load(settings.cpu_kernels))
        log.info("CPU kernels: %s", library.describe(kernels, settings.cpu_kernels))
    model_dir = Path(run.settings.model_dir)
    stop_file = model_dir / STOP_FILE if world.is_root else None

    def stop_requests(saved_bytes: int) -> StopRequests:
        return StopRequests(signalled, stop_file, settings.time_limit or math.inf, saved_bytes)

    features = prepare_features(start, datasets, InterruptibleWorld(world, signalled), stop_requests(0), watchdog)
    recorded = start.recorded_settings(has_stepped=True)
    logger = world.together(lambda: closing(RunLogger(settings, recorded, state)) if world.is_root else None)
    trainer = Trainer(run, start.tensors, state, collectives)

    batch, steps = run.batch, state.step + state.skipped
    sampler = Sampler(state.position, batch.batch_size, world.rank, world.size, order, steps, batch.accumulation_steps)
    if features:
        loader = features["train"].training_batches(sampler, order, run.inputs.random_seed)
    else:
        spare = functools.partial(spare_on_host, world.local_size)
        loader = create_loader(datasets["train"], run.inputs, sampler, runtime.gpu and "/GPU:0", spare)
    requests = stop_requests(3 * sum(tensor.nbytes for tensor in start.tensors.values()))
    loop = Loop(
        trainer=trainer,
        loader=closing(loader),
        evaluator=Evaluator(trainer, datasets.get("val"), world, requests, watchdog, features.get("val")),
        saver=closing(CheckpointSaver(start, trainer, world, watchdog, requests, logger, callbacks)),
        profiler=closing(Profiler(settings.profile_steps, settings.log_dir if world.is_root else None)),
        compile_cache=CompileCache(model_dir, runtime.cache_key, world) if run.paths.xla else None,
        reporter=closing(Reporter(run, state, world.size, logger, start.resumed)),
        callbacks=callbacks,
        datasets=datasets,
        world=world,
        requests=requests,
        watchdog=watchdog,
    )
    if features:
        loop.count_bad_records("train", features["train"].bad)
    return loop


def _describe(run: Run, world: World, runtime: Runtime, averaging: str, datasets: Mapping[str, Dataset]) -> None:
    spec, settings, batch = run.spec, run.settings, run.batch
    counts = " and ".join(f"{len(dataset):,} in {name}" for name, dataset in datasets.items())
    log.info("Records: %s, with %s classes", counts, f"{spec.class_num:,}")
    takes_steps = run.settings.max_iter > 0
    log.info(
        "Model: %s at %s px in %s, %s",
        *(describe_network(spec), spec.image_size, settings.precision),
        f"{run.loss.name} loss, {run.optimizer.name} optimiser" if takes_steps else "no steps",
    )
    if settings.cache_features:
        log.info("No crops or augmentations: each picture is seen as in evaluation, through cached features")
    else:
        names = ", ".join(each.name for each in (*run.inputs.augmentations, *run.inputs.batched))
        log.info("Augmentations after the crop: %s", names or "none")
    log.info("Ranks: %d on %d host(s), each with %s; %s", world.size, len(set(world.hosts)), runtime, averaging)
    if takes_steps and run.paths.tf32 and settings.precision == "float32":
        log.info("This card trains the backbone's float32 in TF32, with 10 bits of 23; heads and scores keep all")
        if world.is_root and _has_original_batch(run):
            log.info(
                "A batch of %d leaves this card waiting; --config=ml-images-bf16 trains the same schedule on 8 cards",
                batch.batch_size,
            )
    if takes_steps:
        log.info(
            "Global batch: %d = %d rank(s) x %d image(s) x %d accumulation step(s)",
            *(batch.global_batch_size, world.size, batch.batch_size, batch.accumulation_steps),
        )


def _has_original_batch(run: Run) -> bool:
    """A job's ranks get settings and no recipe, so the ml-images recipe is known by its schedule."""
    recipe = load_recipe(str(SHIPPED / "ml-images.yaml"), {}).settings
    return (run.settings.batch_size, run.settings.lr_decay_step) == (recipe["batch_size"], recipe["lr_decay_step"])
