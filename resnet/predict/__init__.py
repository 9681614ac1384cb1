"""`resnet predict` and `resnet features`: run a model over image files and write what it gives."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.predict import FeaturesConfig, ImageSettings, PredictConfig
from resnet.config.shared import check_readable
from resnet.errors import UserError
from resnet.inference.listing import check_listing, is_list, list_images
from resnet.inference.outputs import one_line, results_file
from resnet.inference.selection import Selector
from resnet.inference.unfamiliar import LACKING
from resnet.inference.weights import classifier, read_model
from resnet.model.pretrained import Pretrained
from resnet.parts.plugins import load_plugins
from resnet.predict import sharing
from resnet.predict.batches import Batch, Result, in_batches, run_batches
from resnet.predict.destinations import Destination, open_destination
from resnet.predict.formats import ARRAYS, Format
from resnet.predict.journal import identity_in_version_1, identity_of
from resnet.progress import ProgressBar

if TYPE_CHECKING:
    from resnet.inference.engine import Engine

log = logging.getLogger(__name__)
_ORIGINAL_RESULT = "label_pred.txt"


def predict(config: PredictConfig | FeaturesConfig, arguments: Sequence[str], world: World) -> None:
    """All ranks call this. Of those that share the images, only rank 0 looks at the model, the lists and the output."""
    with sharing.sharing_ranks(config, arguments, world) as world, contextlib.ExitStack() as stack:
        output, kind = world.on_root(lambda: _output_and_format(config))
        guarded = world.on_root(lambda: results_file(config, arguments, output, kind))
        world.on_root(lambda: check_listing(config, arguments))
        destination = world.together(
            lambda: stack.enter_context(open_destination(output, kind)) if world.is_root else Destination()
        )
        model = world.on_root(lambda: read_model(config))
        trained, journal = model.spec.conversion.channels, destination.journal
        listed = world.together(lambda: list_images(config, arguments, trained) if world.is_root else iter(()))
        batches = in_batches(listed, config.batch_size)
        form = world.on_root(lambda: _format(kind, config, model))
        with ThreadPoolExecutor(1) as pool:  # The weights are hashed while TensorFlow loads.
            identity = pool.submit(identity_of, config, model, form) if journal else None
            engine = _start_engine(config, model, form, world)
        earlier_identity = functools.partial(identity_in_version_1, config, model, form)
        if world.on_root(lambda: journal and identity and journal.look_for(identity.result(), earlier_identity)):
            batches = sharing.skip_saved(world, batches, config.batch_size, journal)
        world.on_root(destination.start)
        _work_through(batches, engine, form, destination, config.batch_size, world)
        world.on_root(guarded.replacing()(destination.finish))
        stack.close()
        if output not in (None, "-"):
            log.info("Wrote %s", output)
        world.on_root(lambda: check_readable(destination.unreadable, destination.images, config.max_rejects))


def _output_and_format(config: PredictConfig | FeaturesConfig) -> tuple[str | None, str]:
    """The flags of the original's scripts choose its format."""
    output = config.output or config.result
    is_original = bool(config.result or (config.images and not config.list and is_list(config.images)))
    if isinstance(config, FeaturesConfig):
        kind = config.format or config.chosen_format({".npy": "npy", ".npz": "npz"}, is_original)
        if kind in ARRAYS and output in (None, "-"):
            raise UserError(f"--format={kind} needs a file; add --output=features.{kind}")
        return output, kind
    is_original = is_original or bool(config.top_k_pred)
    kind = config.format or config.chosen_format({".jsonl": "jsonl", ".json": "jsonl", ".csv": "csv"}, is_original)
    return output or (_ORIGINAL_RESULT if is_original and not config.format else None), kind


def _format(kind: str, config: ImageSettings, model: Pretrained) -> Format:
    if not isinstance(config, PredictConfig):
        return Format(kind)
    selector = Selector(classifier(model), config.top_k or config.top_k_pred, config.threshold, config.thresholds)
    if not model.unfamiliar:
        log.info(LACKING)
    return Format(kind, selector, bool(model.unfamiliar))


def _start_engine(config: ImageSettings, model: Pretrained, form: Format, world: World) -> "Engine":
    threads = start_tensorflow(world).threads
    world.together(lambda: load_plugins(config.plugins))
    from resnet.inference.engine import Engine

    return Engine(model, threads, form.kind == "original", config)


def _work_through(
    batches: Iterator[Batch], engine: "Engine", form: Format, destination: Destination, batch_size: int, world: World
) -> None:
    def work(own: Iterable[Batch], finish: sharing.Finish) -> None:
        run_batches(engine, own, batch_size, form, finish)

    def receive(result: Result) -> None:
        for _, complaint in result.skipped:
            log.warning("%s", one_line(complaint))
        destination.add(result)
        progress.advance(len(result.names))

    started = time.monotonic()
    with ProgressBar("Predicting", "images", beside_results=True) as progress:
        sharing.share(world, batches, batch_size, work, receive)
    world.on_root(lambda: _sum_up(destination, progress.done, time.monotonic() - started, world.size))


def _sum_up(destination: Destination, new: int, seconds: float, ranks: int) -> None:
    images, unreadable = destination.images, destination.unreadable
    if not images:
        problem = f"none of the {unreadable} images could be read" if unreadable else "no images were found"
        raise UserError(f"{problem}; check the paths (--images=DIR names the folder that those of --list count from)")
    where, earlier = f" on {ranks} ranks" * (ranks > 1), f", {images - new} from before" * (images > new)
    log.info("%d images in %.1f s%s%s, %d unreadable", new, seconds, where, earlier, unreadable)
