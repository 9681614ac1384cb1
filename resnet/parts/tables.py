"""Call a part that answers with rows of pixel counts."""

from typing import Any

import numpy as np

from resnet.errors import UserError
from resnet.parts.plugins import describe_failure
from resnet.parts.registry import Choice, Part, Registry


def table_from(registry: Registry[Part], choice: Choice, columns: tuple[str, ...], *arguments: Any) -> list[list[int]]:
    """Rounded to whole pixels. Raises UserError unless it has rows of `columns`, and the same ones each time."""
    part = f"the {registry.kind} {choice.name}"
    try:
        first, second = (np.array(list(registry.bind(choice)(*arguments)), np.float64) for _ in range(2))
    except Exception as error:
        raise UserError(f"{part} fails with {describe_failure(error)}; mend it") from error
    if first.shape[1:] != (len(columns),) or not np.isfinite(first).all():
        raise UserError(f"{part} returns {first.tolist()}; return a list of ({', '.join(columns)})")
    if not np.array_equal(first, second):
        raise UserError(f"{part} gave two results, so a run could not resume exactly; use no random numbers in it")
    return [[round(value) for value in row] for row in first.tolist()]
