"""What the tests of records and of `resnet data` share."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from resnet.comm.world import World
from resnet.config.records import RecordSettings
from resnet.prepare import BuildSettings, build
from resnet.records import example, find_splits, framing, open_dataset


def picture(seed=0, size=(24, 16), kind="JPEG", **options):
    """A smooth picture that differs for every seed."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return encoded(Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR), kind, **options)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def save_pictures(folder, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(picture(seed))


def numbered_list(folder, count, classes=5):
    """Write `count` pictures and their list. Picture N has class N modulo `classes`."""
    save_pictures(folder, [f"{number}.jpg" for number in range(count)])
    (folder / "list.txt").write_text("".join(f"{number}.jpg\t{number % classes}:1\n" for number in range(count)))
    return folder / "list.txt"


def built(labels, output, **settings):
    build(BuildSettings(list=labels, output=output, **settings))
    return opened(output)


def opened(folder, **settings):
    return open_dataset(find_splits(folder)[0], RecordSettings(**settings), World())


def labels_of(dataset):
    """{record's name: {class index: confidence}}"""
    records = map(dataset.read, range(len(dataset)))
    return {r.name: {int(i): round(float(v), 4) for i, v in zip(r.indices, r.values, strict=True)} for r in records}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def payload(features):
    """A tf.train.Example from {key: value or list}; the type of the values gives their kind."""
    kinds = {bytes: example.BYTES, int: example.INTEGERS, float: example.FLOATS}
    lists = {key: value if isinstance(value, list) else [value] for key, value in features.items()}
    return example.serialize({key: (kinds[type(items[0]) if items else int], items) for key, items in lists.items()})


def write_shard(path, examples):
    """Return the byte offset of every record."""
    framed = [framing.frame(payload(features)) for features in examples]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(framed))
    return np.cumsum([0, *map(len, framed)]).tolist()


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


def named_labels(dataset):
    """{stem of the record's name: {class name: confidence}}"""
    names = dataset.class_names or range(dataset.class_num)
    return {Path(image).stem: {names[i]: v for i, v in row.items()} for image, row in labels_of(dataset).items()}
