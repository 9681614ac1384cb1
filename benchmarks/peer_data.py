"""The plain scripts of everything.py that need no network. usage, in an input's folder: peer_data.py JOB [ARGUMENT...]

Each job imports only what it needs, as a script of its own would.
"""

import collections
import hashlib
import io
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))


def checked(data: bytes) -> bytes:
    from PIL import Image

    with Image.open(io.BytesIO(data)) as image:
        image.draft("RGB", (64, 64))
        image.load()
    return data


def build(labels: str) -> None:
    import pandas as pd
    import tensorflow as tf

    table = pd.read_csv(labels).sample(frac=1, random_state=0)
    numbers = {name: number for number, name in enumerate(Path("names.txt").read_text().split())}
    with tf.io.TFRecordWriter("plain.tfrecords") as writer, ThreadPoolExecutor(CORES) as pool:
        files = pool.map(lambda name: checked(Path("pictures", name).read_bytes()), table["image"])
        for data, tags in zip(files, table["tags"], strict=True):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(data)
            example.features.feature["label/index"].int64_list.value.extend(numbers[tag] for tag in tags.split())
            writer.write(example.SerializeToString())


def parsed(folder: str) -> Any:
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature([], tf.string), "label/index": tf.io.VarLenFeature(tf.int64)}
    records = tf.data.TFRecordDataset(list(map(str, Path(folder).rglob("*.tfrecords"))))
    return records.batch(256).map(lambda batch: tf.io.parse_example(batch, features))


def verify(folder: str) -> None:
    import tensorflow as tf

    files = parsed(folder).map(lambda batch: batch["image"]).unbatch()
    sizes = files.map(lambda data: tf.size(tf.io.decode_jpeg(data, 3)), tf.data.AUTOTUNE)
    print(sum(len(batch) for batch in sizes.batch(256)))


def stats(folder: str) -> None:
    classes, files = collections.Counter[int](), collections.Counter[bytes]()
    for batch in parsed(folder):
        classes.update(batch["label/index"].values.numpy().tolist())
        files.update(hashlib.sha256(data).digest() for data in batch["image"].numpy())
    print(classes.most_common(10), files.total() - len(files))


def convert(folder: str) -> None:
    import gzip

    Path("plain-unpacked").mkdir()
    for path in Path(folder).iterdir():
        with gzip.open(path) as packed, Path("plain-unpacked", path.stem).open("wb") as plain:
            shutil.copyfileobj(packed, plain)


def stage(folder: str) -> None:
    shutil.copytree(folder, "plain-staged")


def download(urls: str) -> None:
    import requests

    (folder := Path("plain-downloaded")).mkdir()
    session = requests.Session()

    def fetch(line: str) -> str:
        url, labels = line.split("\t", 1)
        answer = session.get(url, timeout=30)
        answer.raise_for_status()
        name = f"{hashlib.sha256(url.encode()).hexdigest()}.jpg"
        (folder / name).write_bytes(checked(answer.content))
        return f"{name}\t{labels}\n"

    with ThreadPoolExecutor(8) as pool:
        Path("plain-list.txt").write_text("".join(pool.map(fetch, Path(urls).read_text().splitlines())))


def compare(*runs: str) -> None:
    import pandas as pd
    from matplotlib.figure import Figure

    axes = (figure := Figure()).subplots()
    for run in runs:
        pd.read_json(f"{run}/metrics.jsonl", lines=True).plot(x="step", y="loss", ax=axes, label=run)
    figure.savefig("plain-compare.svg")
    settings = pd.DataFrame({run: pd.read_json(f"{run}/settings.json", typ="series").astype(str) for run in runs})
    print(settings[settings.nunique(axis=1) > 1])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
