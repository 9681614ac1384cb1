"""Decoding in TensorFlow's own ops, as close to `resnet.images` as they allow: upright, and on white."""

import tensorflow as tf

from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.images.exif import JPEG_MARKER, JPEG_PREFIX, ORIENTATION_TAG, SHORT, TURNS
from resnet.images.jpeg import START_OF_SCAN

_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # their offsets in the file


def decode_upright(data: tf.Tensor, rendering: Rendering = AS_FILES_SAY) -> tf.Tensor:
    """JPEG, PNG, GIF, BMP or WebP bytes to uint8 [height, width, 3]."""
    kinds = [
        (_holds(data, 0, b"\xff\xd8"), lambda: _jpeg(data)),
        (_holds(data, 0, b"\x89PNG"), lambda: _png(data, rendering)),
    ]
    image = tf.ensure_shape(tf.case(kinds, default=lambda: _other(data)), [None, None, None])  # RGB or RGBA
    if bands := rendering.bands:
        check = tf.debugging.assert_greater_equal(tf.shape(image)[2], max(bands), f"too few bands for {bands}")
        with tf.control_dependencies([check]):
            shown = tf.gather(image, [band - 1 for band in bands] * (3 // len(bands)), axis=2)
    else:
        shown = tf.cond(tf.shape(image)[2] > 3, lambda: _on_white(image), lambda: image)
    return tf.ensure_shape(shown, [None, None, 3])


def _jpeg(data: tf.Tensor) -> tf.Tensor:
    image = tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")
    start = _find_exif(data)
    orientation = tf.cond(start > 0, lambda: _orientation(tf.strings.substr(data, start, 1 << 16)), lambda: 1)
    steps = tf.constant([TURNS[number][:3] if number in TURNS else [False] * 3 for number in range(10)])
    turn = steps[tf.clip_by_value(orientation, 0, 9)]
    image = tf.cond(turn[0], lambda: _transposed(image), lambda: image)
    return tf.reverse(image, tf.where(turn[1:])[:, 0])


def _transposed(image: tf.Tensor) -> tf.Tensor:
    """On most processors oneDNN prints an error for tf.transpose of bytes, even in a branch that never runs."""
    height, width = tf.shape(image)[0], tf.shape(image)[1]
    return tf.gather(tf.reshape(image, [-1, 3]), tf.range(width)[:, None] + width * tf.range(height))


def _png(data: tf.Tensor, rendering: Rendering) -> tf.Tensor:
    # Asked for four channels, TensorFlow makes an opaque picture of under eight bits almost transparent.
    header = tf.strings.split(data, "IDAT", maxsplit=1)[0]
    has_alpha = _holds(data, _PNG_COLOUR_TYPE, b"\x04") | _holds(data, _PNG_COLOUR_TYPE, b"\x06")
    has_alpha |= tf.size(tf.strings.split(header, "tRNS")) > 1
    black, white = rendering.range_of("uint16") or (0, 65535)
    opaque = (black, white) if rendering.bands else (0, 65535)  # a band that is named is no alpha

    def deep(channels: int) -> tf.Tensor:
        low, high = (
            tf.constant(ends[:channels], tf.float32) for ends in zip(*[(black, white)] * 3, opaque, strict=True)
        )
        values = tf.cast(tf.io.decode_png(data, channels, tf.uint16), tf.float32)
        return tf.cast(tf.round(tf.clip_by_value((values - low) * (255 / (high - low)), 0, 255)), tf.uint8)

    def decode(channels: int) -> tf.Tensor:
        return tf.cond(
            _holds(data, _PNG_DEPTH, b"\x10"), lambda: deep(channels), lambda: tf.io.decode_png(data, channels)
        )

    return tf.cond(has_alpha, lambda: decode(4), lambda: decode(3))


def _other(data: tf.Tensor) -> tf.Tensor:
    image = tf.raw_ops.DecodeImage(contents=data, expand_animations=False)
    channels = tf.shape(image)[2]
    # With eight bits a pixel a BMP has a palette, which TensorFlow would take for shades of grey.
    check = tf.debugging.assert_greater_equal(channels, 3, "a BMP with a palette cannot be decoded; send a PNG")
    with tf.control_dependencies([check]):
        has_alpha = tf.equal(channels, 4) & ~_holds(data, 0, b"BM")
        return tf.cond(has_alpha, lambda: image, lambda: image[..., :3])


def _on_white(image: tf.Tensor) -> tf.Tensor:
    colour, alpha = tf.cast(image[..., :3], tf.int32), tf.cast(image[..., 3:], tf.int32)
    return tf.cast((colour * alpha + 255 * (255 - alpha) + 127) // 255, tf.uint8)


def _find_exif(data: tf.Tensor) -> tf.Tensor:
    """Where a JPEG's EXIF data starts, or 0."""

    def header(position: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.io.decode_raw(_slice(data, position, 4), tf.uint8, fixed_length=4), tf.int32)

    def is_exif(position: tf.Tensor) -> tf.Tensor:
        return _holds(data, position, bytes([0xFF, JPEG_MARKER])) & _holds(data, position + 4, JPEG_PREFIX)

    def is_other_segment(position: tf.Tensor) -> tf.Tensor:
        found = header(position)
        return tf.equal(found[0], 0xFF) & tf.not_equal(found[1], START_OF_SCAN) & ~is_exif(position)

    def skip(position: tf.Tensor) -> list[tf.Tensor]:
        found = header(position)
        return [position + tf.where(tf.equal(found[1], 0xFF), 1, 2 + found[2] * 256 + found[3])]

    [position] = tf.while_loop(is_other_segment, skip, [tf.constant(2)], [tf.TensorShape([])])
    return tf.where(is_exif(position), position + 10, 0)


def _orientation(exif: tf.Tensor) -> tf.Tensor:
    octets = tf.cast(tf.io.decode_raw(exif, tf.uint8), tf.int64)
    last = tf.size(octets, tf.int64) - 1

    def number(offsets: tf.Tensor, width: int) -> tf.Tensor:
        digits = tf.gather(octets, tf.minimum(offsets[..., None] + tf.range(width, dtype=tf.int64), last))
        rising = [256**place for place in range(width)]
        # Reversed here: TensorFlow's layout optimiser prints an error for a slice with a negative stride.
        little, big = (tf.constant(weights, tf.int64) for weights in (rising, rising[::-1]))
        return tf.reduce_sum(digits * tf.where(_holds(exif, 0, b"II"), little, big), axis=-1)

    directory = number(tf.constant(4, tf.int64), 4)
    entries = directory + 2 + 12 * tf.range(number(directory, 2))
    entries = tf.boolean_mask(entries, tf.equal(number(entries, 2), ORIENTATION_TAG))
    values = tf.where(tf.equal(number(entries + 2, 2), SHORT), number(entries + 8, 2), number(entries + 8, 4))
    return tf.cast(tf.concat([values, [1]], axis=0)[0], tf.int32)


def _slice(data: tf.Tensor, start: tf.Tensor | int, length: int) -> tf.Tensor:
    return tf.strings.substr(data, tf.minimum(start, tf.strings.length(data)), length)


def _holds(data: tf.Tensor, start: tf.Tensor | int, expected: bytes) -> tf.Tensor:
    return tf.equal(_slice(data, start, len(expected)), expected)
