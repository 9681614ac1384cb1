"""One scale for a set."""

import numpy as np
import pytest

from resnet.config.pictures import AS_FILES_SAY, PictureSettings
from resnet.errors import UserError
from resnet.images.survey import survey
from tests.data_support import picture
from tests.deep_pictures import bands_tiff, filled, png, ramp, tiff


def with_first(values, first):
    values[0, 0] = first
    return values


def tagged(top):
    return tiff(ramp(top), [(281, "H", top)])


@pytest.mark.parametrize(
    ("files", "ranges", "is_guessed"),
    [
        ([picture(), png(ramp(255, "u1")), b"junk"], {}, False),
        ([png(ramp(200)), png(ramp(1000))], {"uint16": (0, 1023)}, True),
        ([png(ramp(200)), tiff(ramp(3000))], {"uint16": (0, 4095)}, True),
        ([png(ramp(16000))], {"uint16": (0, 16383)}, True),
        ([png(ramp(6000)), png(ramp(40000))], {"uint16": (0, 65535)}, False),
        ([png(with_first(ramp(4000), 65535))], {"uint16": (0, 4095)}, True),
        ([png(ramp(900), sBIT=b"\x0c"), png(ramp(0), sBIT=b"\x0c")], {"uint16": (0, 4095)}, False),
        ([png(ramp(900), sBIT=b"\x0c"), png(ramp(60000), sBIT=b"\x0c")], {"uint16": (0, 65535)}, False),
        ([tagged(700), tagged(3100)], {"uint16": (0, 3100)}, False),
        ([tagged(700), png(ramp(4000))], {"uint16": (0, 4095)}, True),
        ([tiff(ramp(1.02, "f4")), tiff(ramp(0.05, "f8"))], {"float": (0, 1)}, False),
        ([tiff(ramp(9, "f4")), tiff(ramp(250, "f4"))], {"float": (0, 255)}, True),
        ([tiff(np.minimum(ramp(0.004, "f4"), 0.003))], {"float": (0, 0.003)}, True),
        ([tiff(np.full((6, 8), np.nan)), tiff(ramp(1, "f4", -1))], {"float": (-1, 1)}, True),
        ([tiff(ramp(3500, "i2", -2000).clip(-1024, 3071))], {"int16": (-1024, 3071)}, True),
        ([tiff(np.where(ramp(9) < 3, -9999, ramp(4000, "i2")))], {"int16": (0, 4095)}, True),
        ([png(ramp(4000)), tiff(ramp(1, "f4"))], {"uint16": (0, 4095), "float": (0, 1)}, True),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_the_scale_comes_from_tags_or_else_from_values_with_a_warning(files, ranges, is_guessed, caplog):
    assert dict(survey(files, AS_FILES_SAY, "set").ranges) == ranges
    assert ["no tag gives" in message for message in caplog.messages if "WARNING" in message] == [True] * is_guessed


@pytest.mark.parametrize(
    ("data", "flags", "warning"),
    [
        (png(ramp(4000)), {"pixel_range": "16bit"}, "nearly black, the brightest tone of a typical one being 16"),
        (png(ramp(31000, black=29000)), {"pixel_range": "16bit"}, "nearly flat"),
        (png(ramp(15, "u1")), {}, "nearly black"),
        (picture(), {"pixel_range": "12bit"}, "changes none"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_set_that_comes_out_badly_is_warned_of(data, flags, warning, caplog):
    survey([data] * 3, PictureSettings(**flags).conversion, "set")
    assert warning in caplog.text


INFRARED = filled((20, 50, 80, 15))


@pytest.mark.parametrize(
    ("files", "flag"),
    [
        ([png(ramp(65535))] * 90 + [png(ramp(4000))] * 3, "pixel_range=0,65535"),
        ([tiff(ramp(1, "f4")), tiff(ramp(250, "f4"))], "pixel_range=0,255"),
        ([tiff(ramp(4000), [(281, "H", 65535)])], "pixel_range=0,4095"),
        ([png(ramp(31000, black=29000))], "pixel_range=29043,30957"),
        ([tiff(INFRARED, photometric="rgb")] * 2 + [picture()] * 9, "bands=1,2,3"),
        ([png(INFRARED)] * 2 + [picture()], "bands=1,2,3"),
        ([png(INFRARED)], "bands=rgba"),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_a_set_that_would_come_out_wrong_stops_until_it_has_the_flag_that_is_named(files, flag):
    with pytest.raises(UserError, match=f"--{flag}"):
        survey(files, AS_FILES_SAY, "set")
    given = PictureSettings(**dict([flag.split("=")])).conversion
    assert survey(files, given, "set") == given


def test_a_stray_picture_does_not_stop_a_set():
    files = [bands_tiff(INFRARED), png(INFRARED), *[png(ramp(65535))] * 90, png(ramp(4000))]
    assert survey(files, AS_FILES_SAY, "set").ranges == (("uint16", (0, 65535)),)


def test_bands_that_no_picture_has_stop_at_once():
    with pytest.raises(UserError, match="no picture tried in set.*3 band.*--bands=4,3,2"):
        survey([picture()], PictureSettings(bands="4,3,2").conversion, "set")


def test_few_files_of_an_ordinary_set_are_read():
    files = iter([picture()] * 500)
    survey(files, AS_FILES_SAY, "set")
    assert len(list(files)) == 500 - 64
