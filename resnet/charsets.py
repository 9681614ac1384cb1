"""Bytes become text by one call of charset-normalizer."""

import math

from charset_normalizer import CharsetMatch, from_bytes

WINDOWS = "cp1252"
_CANDIDATES = ["utf_8", "utf_16", "utf_32", WINDOWS]  # The library takes UTF-16 and UTF-32 only after their mark.


def decode(data: bytes) -> CharsetMatch | None:
    """Return the text, which `str` gives, with its encoding. Return None if the caller must refuse these bytes."""
    # The library judges how much a text looks like prose, which a list of paths never does, so that test is off.
    match = from_bytes(
        data, steps=1, chunk_size=0, threshold=math.inf, cp_isolation=_CANDIDATES, preemptive_behaviour=False
    ).best()
    # A list that was joined from UTF-8 and Windows-1252 is valid as the latter, but its UTF-8 would come out garbled.
    is_mixed = match and match.encoding == WINDOWS and not data.decode(errors="ignore").isascii()
    return None if is_mixed else match
