"""What other people's label features mean. Those of TFDS follow its builders in version 4.9."""

import gzip
import json
import logging

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from resnet.config.data import ConvertSettings
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.prepare.convert import convert
from resnet.records import example, framing
from resnet.records.meaning import detect_schema
from resnet.records.sources import Source
from tests.data_support import labels_of, opened, payload, picture, write_shard

IMAGE = picture()


def read(folder, records, **settings):
    write_shard(folder / "0.tfrecords", [{"image": IMAGE, "name": b"%d" % n, **one} for n, one in enumerate(records)])
    return list(labels_of(opened(folder, **settings)).values())


SETS = {
    "open_images_v4": (
        [{"objects/label": [0, 1, 2], "objects/confidence": [10, 0, 0]}, {"objects/label": 1, "objects/confidence": 7}],
        [{0: 1}, {1: 0.7}],
    ),
    "open_images_challenge2019": ([{"objects/label": [0, 2], "objects/confidence": [0.0, 1.0]}], [{2: 1}]),
    "voc": (
        [{"labels": [0, 1], "labels_no_difficult": 1}, {"labels": [1, 2], "labels_no_difficult": [1, 2]}],
        [{0: -1, 1: 1}, {1: 1, 2: 1}],
    ),
    "coco": ([{"objects/label": [0, 1, 1]}, {"objects/label": [0, 0, 0]}], [{0: 1, 1: 1}, {0: 1}]),
    "coco panoptic": ([{"panoptic_objects/label": [2, 2]}], [{2: 1}]),
    "lvis": ([{"objects/label": [2, 2], "neg_category_ids": 0}], [{2: 1}]),
    "bigearthnet": ([{"labels": [2]}, {"labels": [0]}], [{2: 1}, {0: 1}]),
    "imagenet2012_real": ([{"original_label": 0, "real_label": [1, 2]}], [{1: 1, 2: 1}]),
    "imagenet2012_multilabel": (
        [{"correct_multi_labels": 2, "unclear_multi_labels": 1, "wrong_multi_labels": 0}],
        [{1: -1, 2: 1}],
    ),
    "celeb_a": ([{"attributes/Bald": 0, "attributes/Young": 1, "landmarks/nose_x": 80}], [{1: 1}]),
    "chexpert": ([{"label": [1, 0, 2, 3], "image_view": 0}, {"label": [3, 3, 1, 1]}], [{0: 1, 1: -1}, {2: 1, 3: 1}]),
    "open images for the object detection api": (
        [{"image/class/label": [0, 3], "image/class/confidence": [0.0, 1.0]}],
        [{3: 1}],
    ),
    "float indices": ([{"label": [2.0]}, {"label": [0.0, 3.0]}], [{2: 1}, {0: 1, 3: 1}]),
    "padded": ([{"label": [2, -1, -1]}, {"label": [0, 3, -1]}], [{2: 1}, {0: 1, 3: 1}]),
}


@pytest.mark.parametrize("name", SETS)
def test_the_labels_of_public_sets(tmp_path, name):
    records, expected = SETS[name]
    assert read(tmp_path, records) == expected


def test_unlisted_classes_can_be_unknown(tmp_path):
    records = [{"objects/label": [0, 2], "objects/confidence": [10, 0]}]
    assert read(tmp_path, records, unlisted="ignore") == [{0: 1, 1: -1}]


def test_a_declared_list_of_classes_is_no_vector(tmp_path):
    declared = {"sequence": {"feature": {"classLabel": {"numClasses": "5"}}}}
    (tmp_path / "features.json").write_text(json.dumps({"featuresDict": {"features": {"labels": declared}}}))
    assert read(tmp_path, [{"labels": [0, 1]}] * 2) == [{0: 1, 1: 1}] * 2


@seed(15)
@given(
    st.integers(2, 9).flatmap(
        lambda n: st.lists(st.lists(st.booleans(), min_size=n, max_size=n), max_size=5, min_size=1)
    ),
    st.sampled_from(["<f2", "<f4", "<f8", "u1", "?", "<i4", "<i8"]),
)
def test_raw_vectors_of_any_type(tmp_path_factory, rows, dtype):
    rows = [*rows, [True] * len(rows[0])]
    payloads = [payload({"image": IMAGE, "label": np.array(row, dtype).tobytes()}) for row in rows]
    source = Source(tmp_path_factory.getbasetemp(), ())
    schema = detect_schema(list(map(example.parse, payloads)), RecordSettings(), source, is_ours=False)
    found = [schema.record(one, len(rows[0])).indices.tolist() for one in payloads]
    assert found == [np.flatnonzero(row).tolist() for row in rows]


@pytest.mark.parametrize(
    ("records", "message", "cure", "expected"),
    [
        ([{"label": [-1, 1, 1]}], "--minus_one", {"minus_one": "absent"}, [{1: 1, 2: 1}]),
        ([{"label": [3, 3, 0]}], "--label_kind", {"label_kind": "indices"}, [{0: 1, 3: 1}]),
        ([{"label": [2.5, 31.0], "y": 1}], "--label_key", {"label_key": "y"}, [{1: 1}]),
        ([{"label": b"cat", "y": 1}], "--label_key", {"label_key": "y"}, [{1: 1}]),
        ([{"labels": [0, 2], "labels/confidence": [5, 1], "y": 1}], "goes up to 5", {"label_key": "y"}, [{1: 1}]),
    ],
)
def test_an_unclear_feature_stops_until_a_flag_settles_it(tmp_path, records, message, cure, expected):
    with pytest.raises(UserError, match=message):
        read(tmp_path, records)
    assert read(tmp_path, records, **cure) == expected


def test_what_was_understood_is_shown_and_doubted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "resnet")
    read(tmp_path, [{"label": [0, 1, 1], "age": 31}] * 4)
    for text in ("from 'label', read as a value for every class", "'age'", "2: class 1, class 2", "the same classes"):
        assert text in caplog.text


def test_a_record_that_claims_2_gib_is_refused_at_its_header(tmp_path):
    length = (2**31 - 100).to_bytes(8, "little")
    header = length + framing.FOOTER.pack(framing.checksum(length))
    with (tmp_path / "0.tfrecords").open("wb") as file:
        file.write(header)
        file.truncate(2**31 - 100 + framing.OVERHEAD)
    with pytest.raises(UserError, match="claims 2,147,483,548 bytes"):
        opened(tmp_path)
    (tmp_path / "0.tfrecords").write_bytes(gzip.compress(header + bytes(1000)))
    with pytest.raises(UserError, match="claims 2,147,483,548 bytes"):
        convert(ConvertSettings(data_dir=tmp_path, output=tmp_path / "plain"))
