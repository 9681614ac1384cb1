"""Decoding in TensorFlow's own ops. A file comes out as `resnet.images` shows it, or the call fails and says why."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf
from tensorflow import Tensor

from resnet.config.pictures import ANY_TYPE, AS_FILES_SAY, FIRST_THREE, RgbConversion, bands_flag
from resnet.images.faults import TOO_LARGE, Ambiguity
from resnet.images.jpeg import JPEG_MARKER, JPEG_PREFIX, MAX_PIXELS, ORIENTATION_TAG, SHORT, START_OF_SCAN, TURNS
from resnet.images.ranges import seems_shallower
from resnet.images.raster import MEASURED_PIXELS, MOST_CLIPPED, NEARLY_BLACK

_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # These are offsets in the file.
_BMP_BITS, _BMP_COMPRESSION, _BMP_MASKS = 28, 30, 54  # These are offsets too.
_WEBP_FLAGS, _WEBP_ANIMATED, _WEBP_ALPHA = 20, 0x02, 0x10  # These are a byte's offset and two of its bits.
_BGR_MASKS = bytes.fromhex("0000ff00 00ff0000 ff000000")
_FRAMES, _ADOBE = (0xC0, 0xC1, 0xC2), 0xEE  # These are JPEG markers.
_AS_PNG = "; send it as a PNG"


def decode_upright(data: Tensor, conversion: RgbConversion = AS_FILES_SAY) -> Tensor:
    """JPEG, PNG, GIF, BMP or WebP bytes to uint8 [height, width, 3]."""
    bands = conversion.picked_bands
    kinds = [
        (_holds(data, 0, b"\xff\xd8"), lambda: _jpeg(data, bands)),
        (_holds(data, 0, b"\x89PNG"), lambda: _png(data, conversion)),
        (_holds(data, 8, b"WEBP"), lambda: _webp(data)),
        (_holds(data, 0, b"GIF8"), lambda: (_gif(data, bands), 1)),
        (_holds(data, 0, b"BM"), lambda: (_bmp(data), 1)),
    ]
    is_known = tf.reduce_any([is_kind for is_kind, _ in kinds])
    with _requiring(is_known, "the file is not a JPEG, PNG, GIF, BMP or WebP" + _AS_PNG):
        image, orientation = tf.case(kinds[:-1], default=kinds[-1][1])
    image = tf.ensure_shape(image, [None, None, None])  # It may be RGB or RGBA.
    with _requiring(tf.size(image[..., 0]) <= MAX_PIXELS, f"the image {TOO_LARGE}"):
        if bands:
            with _requiring(tf.shape(image)[2] >= max(bands), f"the image has too few bands for {bands_flag(bands)}"):
                shown = tf.gather(image, [band - 1 for band in bands] * (3 // len(bands)), axis=2)
        else:
            shown = tf.cond(tf.shape(image)[2] > 3, lambda: _on_white(image), lambda: image)
    return tf.ensure_shape(_turned(shown, orientation), [None, None, 3])


def _jpeg(data: Tensor, bands: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    def find(markers: tuple[int, ...], prefix: bytes = b"") -> Tensor:
        """The first such segment, or else the scan."""

        def goes_on(at: Tensor) -> Tensor:
            first, marker = tf.unstack(_octets(data, at, 2))
            is_wanted = tf.reduce_any(tf.equal(marker, markers)) & _holds(data, at + 4, prefix)
            return tf.equal(first, 0xFF) & tf.not_equal(marker, START_OF_SCAN) & ~is_wanted

        return _walk(2, goes_on, lambda at: tf.where(_holds(data, at, b"\xff\xff"), 1, 2 + _number(data, at + 2, 2)))

    exif, frame, adobe = find((JPEG_MARKER,), JPEG_PREFIX), find(_FRAMES), find((_ADOBE,), b"Adobe")
    channels = _number(data, frame + 9, 1)
    # Decoders disagree on whether CMYK without Adobe's mark is inverted.
    is_plain = _holds(data, exif, b"\xff") & ((channels < 4) | _holds(data, adobe + 4, b"Adobe"))
    fault = "the JPEG has a damaged header, or CMYK of a rare kind" + _AS_PNG
    with _requiring(is_plain, fault), _requiring_colour(channels > 1, bands):
        image = tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")
    return image, _orientation(tf.where(_holds(data, exif + 4, JPEG_PREFIX), _slice(data, exif + 4, 1 << 16), ""))


def _png(data: Tensor, conversion: RgbConversion) -> tuple[Tensor, Tensor]:
    def chunk(name: bytes) -> Tensor:
        def find() -> Tensor:
            def goes_on(at: Tensor) -> Tensor:
                return (at < tf.strings.length(data)) & ~_holds(data, at + 4, name)

            at = _walk(8, goes_on, lambda at: 12 + _number(data, at, 4))
            return _slice(data, at + 8, _number(data, at, 4))

        return tf.cond(_contains(data, name), find, lambda: tf.constant(b""))  # A large file has thousands of chunks.

    def decode(channels: int) -> Tensor:
        def deep() -> Tensor:
            return _eight_bits(tf.io.decode_png(data, channels, tf.uint16), channels, chunk(b"sBIT"), conversion)

        return tf.cond(_holds(data, _PNG_DEPTH, b"\x10"), deep, lambda: tf.io.decode_png(data, channels))

    exif, kind = chunk(b"eXIf"), _number(data, _PNG_COLOUR_TYPE, 1)
    hides_exif = _contains(data, b"XtRaw profile type exif\0") | _contains(data, b"tEXtexif\0")
    hides_xmp = _contains(data, b"iTXtXML:com.adobe.xmp\0\1") | _contains(data, b"zTXtXML:com.adobe.xmp\0")
    is_hidden = (hides_exif & tf.equal(exif, "")) | (hides_xmp & tf.equal(_orientation(exif), 0))
    # Asked for four channels, TensorFlow makes an opaque picture of under eight bits almost transparent.
    has_alpha = (kind >= 4) | (tf.not_equal(chunk(b"tRNS"), "") & (not conversion.picked_bands))
    fault = "the PNG may hide an orientation in encoded text; save it upright, without metadata"
    with _requiring(~is_hidden, fault), _requiring_colour(tf.not_equal(kind % 4, 0), conversion.picked_bands):
        return tf.cond(has_alpha, lambda: decode(4), lambda: decode(3)), _exif_or_xmp(exif, data)


def _eight_bits(samples: Tensor, channels: int, significant: Tensor, conversion: RgbConversion) -> Tensor:
    """Do what `raster.to_rgb` does, for a PNG of 16 bits. `significant` is its sBIT chunk."""
    black, white = conversion.range_of("uint16") or (0, 65535)
    values = tf.cast(samples, tf.float32)
    levels = tf.clip_by_value((values - black) * (255 / (white - black)), 0, 255)
    if has_alpha := channels == 4 and not conversion.picked_bands:
        opaque = tf.where(tf.equal(tf.reduce_max(values[..., 3]), white) & (white > 1), float(white), 65535.0)
        opacity = tf.minimum(values[..., 3:] / opaque, 1)
        levels = levels[..., :3] * opacity + 255 * (1 - opacity)
    if conversion.range_of(ANY_TYPE):
        return tf.cast(tf.round(levels), tf.uint8)
    step = tf.cast(tf.math.ceil(tf.sqrt(tf.size(values[..., 0]) / MEASURED_PIXELS)), tf.int32)
    grid = tf.ensure_shape(values[::step, ::step], [None, None, channels])
    shown = tf.gather(grid, [min(band, channels) - 1 for band in conversion.picked_bands or FIRST_THREE], axis=2)
    measured = tf.sort(tf.reshape(tf.boolean_mask(shown, grid[..., 3] > 0) if has_alpha else shown, [-1]))
    measured = tf.cond(tf.size(measured) > 0, lambda: measured, lambda: tf.fill([1], float(black)))
    top, peak = measured[tf.cast(0.999 * tf.cast(tf.size(measured) - 1, tf.float64), tf.int32)], measured[-1]
    margin, spread = NEARLY_BLACK * (white - black) / 255, peak - measured[0]
    is_flat = (spread > 0) & (spread <= margin) & (not conversion.range_of("uint16"))
    clipped = tf.reduce_mean(tf.cast((measured < black - margin) | (measured > white + margin), tf.float32))
    stated = 2 ** tf.cast(tf.reduce_max(_octets(significant, 0, 3)), tf.float32) - 1
    has_own_depth = (peak > 0) & (peak <= stated) & (stated < 65535) & tf.not_equal(stated, white)
    is_faint = is_flat | has_own_depth | seems_shallower(top, peak, "uint16", (black, white))
    fault = "the image has {0.value} (the flag goes to `resnet export`)".format
    with _requiring(clipped <= MOST_CLIPPED, fault(Ambiguity.CLIPPED)), _requiring(~is_faint, fault(Ambiguity.FAINT)):
        return tf.cast(tf.round(levels), tf.uint8)


def _webp(data: Tensor) -> tuple[Tensor, Tensor]:
    def length(at: Tensor) -> Tensor:
        return _number(data, at + 4, 4, is_little=True)

    def goes_on(at: Tensor) -> Tensor:
        return (at < tf.strings.length(data)) & ~_holds(data, at, b"EXIF")

    at = _walk(12, goes_on, lambda at: 8 + (length(at) + 1) // 2 * 2)
    # TensorFlow writes past its buffer for an animation that does not say that it has alpha, so each is made to.
    flags = tf.where(_holds(data, 12, b"VP8X"), _number(data, _WEBP_FLAGS, 1), 0)
    lacks_alpha = tf.equal(flags & (_WEBP_ANIMATED | _WEBP_ALPHA), _WEBP_ANIMATED)
    marked = _slice(data, 0, _WEBP_FLAGS) + bytes([_WEBP_ANIMATED | _WEBP_ALPHA]) + _slice(data, _WEBP_FLAGS + 1, -1)
    image = tf.raw_ops.DecodeWebP(contents=tf.where(lacks_alpha, marked, data))[0]
    return image[..., : tf.where(lacks_alpha, 3, 4)], _exif_or_xmp(_slice(data, at + 8, length(at)), data)


def _gif(data: Tensor, bands: tuple[int, ...]) -> Tensor:
    """TensorFlow makes the transparent colour black. So it gets the first frame with that colour white and opaque."""

    def palette(flags_at: Tensor | int, start: Tensor | int) -> Tensor:
        flags = _number(data, flags_at, 1)
        return _slice(data, start, tf.where(flags >= 128, 6 * 2 ** (flags % 8), 0))

    def skip_extension(at: Tensor, clear: Tensor) -> tuple[Tensor, Tensor]:
        says_clear = _holds(data, at + 1, b"\xf9") & tf.equal(_number(data, at + 3, 1) % 2, 1)
        last = _walk(at + 2, lambda block: _number(data, block, 1) > 0, lambda block: 1 + _number(data, block, 1))
        return last + 1, tf.where(says_clear, _number(data, at + 6, 1), clear)

    shared = palette(10, 13)
    first = 13 + tf.strings.length(shared), tf.constant(256)
    frame, clear = tf.while_loop(lambda at, _: _holds(data, at, b"!"), skip_extension, first, (tf.TensorShape([]),) * 2)
    own = palette(frame + 9, frame + 10)

    def whitened(colours: Tensor) -> Tensor:
        changed = _slice(colours, 0, 3 * clear) + b"\xff\xff\xff" + _slice(colours, 3 * clear + 3, -1)
        return colours if bands else _slice(changed, 0, tf.strings.length(colours))

    rest = _slice(data, frame + 10 + tf.strings.length(own), -1)
    opaque = _slice(data, 0, 13) + whitened(shared) + _slice(data, frame, 10) + whitened(own) + rest
    is_whole = tf.equal(_slice(data, frame, 9), b",\0\0\0\0" + _slice(data, 6, 4))
    with _requiring(is_whole, "the GIF is damaged, or its first frame does not fill it" + _AS_PNG):
        return tf.raw_ops.DecodeImage(contents=opaque, expand_animations=False)


def _bmp(data: Tensor) -> Tensor:
    """TensorFlow takes every BMP for plain rows of blue, green and red."""
    header, bits = _number(data, 14, 4, is_little=True), _number(data, _BMP_BITS, 2, is_little=True)
    is_plain = _holds(data, _BMP_COMPRESSION, b"\0") & (bits >= 24)
    has_masks = _holds(data, _BMP_COMPRESSION, b"\3") & tf.equal(bits, 32) & _holds(data, _BMP_MASKS, _BGR_MASKS)
    has_alpha = has_masks & (header >= 56) & _holds(data, _BMP_MASKS + 12, b"\0\0\0\xff")
    with _requiring((header >= 40) & (is_plain | has_masks), "the BMP has a palette or packed colours" + _AS_PNG):
        return tf.raw_ops.DecodeImage(contents=data, expand_animations=False)[..., : tf.where(has_alpha, 4, 3)]


def _on_white(image: Tensor) -> Tensor:
    colour, alpha = tf.cast(image[..., :3], tf.int32), tf.cast(image[..., 3:], tf.int32)
    return tf.cast((colour * alpha + 255 * (255 - alpha) + 127) // 255, tf.uint8)


def _turned(image: Tensor, orientation: Tensor) -> Tensor:
    steps = tf.constant([TURNS[number][:3] if number in TURNS else [False] * 3 for number in range(10)])
    turn = steps[tf.clip_by_value(orientation, 0, 9)]
    return tf.reverse(tf.cond(turn[0], lambda: _transposed(image), lambda: image), tf.where(turn[1:])[:, 0])


def _transposed(image: Tensor) -> Tensor:
    """On most processors oneDNN prints an error for tf.transpose of bytes, even in a branch that never runs."""
    height, width = tf.shape(image)[0], tf.shape(image)[1]
    return tf.gather(tf.reshape(image, [-1, 3]), tf.range(width)[:, None] + width * tf.range(height))


def _exif_or_xmp(exif: Tensor, data: Tensor) -> Tensor:
    """Pillow takes the orientation from XMP's text where EXIF has none."""
    after = tf.concat([tf.strings.split(data, "tiff:Orientation", maxsplit=1)[1:], [""]], 0)[0]
    digit = _number(after, tf.where(_holds(after, 0, b">"), 1, 2), 1) - ord("0")
    orientation = _orientation(exif)
    return tf.where(orientation > 0, orientation, digit)


def _orientation(exif: Tensor) -> Tensor:
    """0 if there is none."""
    exif = tf.where(_holds(exif, 0, JPEG_PREFIX), _slice(exif, len(JPEG_PREFIX), -1), exif) + b"\0"
    octets = tf.cast(tf.io.decode_raw(exif, tf.uint8), tf.int64)
    last = tf.size(octets, tf.int64) - 1

    def number(offsets: Tensor, width: int) -> Tensor:
        digits = tf.gather(octets, tf.minimum(offsets[..., None] + tf.range(width, dtype=tf.int64), last))
        rising = [256**place for place in range(width)]
        # Reversed here: TensorFlow's layout optimiser prints an error for a slice with a negative stride.
        little, big = (tf.constant(weights, tf.int64) for weights in (rising, rising[::-1]))
        return tf.reduce_sum(digits * tf.where(_holds(exif, 0, b"II"), little, big), axis=-1)

    directory = number(tf.constant(4, tf.int64), 4)
    entries = directory + 2 + 12 * tf.range(number(directory, 2))
    entries = tf.boolean_mask(entries, tf.equal(number(entries, 2), ORIENTATION_TAG))
    values = tf.where(tf.equal(number(entries + 2, 2), SHORT), number(entries + 8, 2), number(entries + 8, 4))
    return tf.cast(tf.concat([values, [0]], axis=0)[0], tf.int32)


def _requiring(condition: Tensor, otherwise: str) -> AbstractContextManager[None]:
    """Ops that are made in this context run only if the condition holds."""
    return tf.control_dependencies([tf.debugging.Assert(condition, [otherwise])])


def _requiring_colour(has_colour: Tensor, bands: tuple[int, ...]) -> AbstractContextManager[None]:
    """TensorFlow gives a grey picture three bands that it does not have."""
    suits_grey = bands == FIRST_THREE or set(bands) <= {1}
    return _requiring(has_colour | suits_grey, f"the image is grey, with too few bands for {bands_flag(bands)}")


def _walk(start: Tensor | int, goes_on: Callable[[Tensor], Tensor], length: Callable[[Tensor], Tensor]) -> Tensor:
    """The offset of the first of a file's consecutive parts at which `goes_on` is false."""
    return tf.while_loop(goes_on, lambda at: [at + length(at)], [tf.convert_to_tensor(start)], [tf.TensorShape([])])[0]


def _number(data: Tensor, start: Tensor | int, width: int, is_little: bool = False) -> Tensor:
    """Unsigned, and capped so that an offset in a damaged file cannot overflow."""
    weights = [256**place for place in range(width)][:: 1 if is_little else -1]
    return tf.cast(
        tf.minimum(tf.reduce_sum(tf.cast(_octets(data, start, width), tf.int64) * weights), 1 << 29), "int32"
    )


def _octets(data: Tensor, start: Tensor | int, count: int) -> Tensor:
    """Beyond the end they are 0."""
    padded = _slice(_slice(data, start, count) + bytes(count), 0, count)
    return tf.cast(tf.reshape(tf.io.decode_raw(padded, tf.uint8), [count]), tf.int32)


def _slice(data: Tensor, start: Tensor | int, length: Tensor | int) -> Tensor:
    return tf.strings.substr(data, tf.minimum(start, tf.strings.length(data)), length)


def _holds(data: Tensor, start: Tensor | int, expected: bytes) -> Tensor:
    return tf.equal(_slice(data, start, len(expected)), expected)


def _contains(data: Tensor, expected: bytes) -> Tensor:
    return tf.size(tf.strings.split(data, expected, maxsplit=1)) > 1
