"""The model card of a PyTorch export."""

import contextlib
import math

from resnet.files import read_json
from resnet.inference.outputs import as_code
from resnet.inference.unfamiliar import LACKING
from resnet.inference.weights import class_names, describe, run_folder
from resnet.model.pretrained import Pretrained
from resnet.version import VERSION

_MOST_NAMED = 100
_CARD = """---
library_name: timm
pipeline_tag: image-classification
tags: [timm, image-classification]
---

# Image classifier

{about}. It was exported by resnet-horovod {version}.

## Use

Install `torch` and `timm`, and run this in the model's folder:

```python
from PIL import Image
from model import Classifier

classifier = Classifier()
result = classifier.predict(Image.open("photo.jpg"))
print([name for name, is_present in zip(classifier.class_names, result["decisions"][0]) if is_present])
```

The result also has `scores`, `logits` and `features`. {unfamiliar}
`Classifier` is an ordinary module: its `forward` takes a normalised batch, and returns logits.

{timm}

## Scores

{scores}

## Classes

{classes}

## Limits

The model knows only pictures like those that it was trained on. The licence of the weights that it started from, and
that of its training data, may apply to it.
"""
_WITH_HEAD = """`timm.create_model("local-dir:FOLDER", pretrained=True)` loads the whole network, and gives logits for
a {activation}. It lacks the thresholds{lacks}. timm's transform rounds resized pixels otherwise, which can move a score
in its second or third decimal."""
_WITHOUT_HEAD = """`timm.create_model("local-dir:FOLDER", pretrained=True)` loads only the backbone, since timm lacks
this head. **Its output is features, not scores.** `model.py` adds the head."""


def model_card(model: Pretrained, model_dir: str, has_head: bool) -> str:
    spec, names = model.spec, class_names(model.spec)
    lacks = ", the mean over mirror images" * (spec.eval_flips != "none")
    lacks += ", and the softmax over each question's answers" * bool(spec.competing)
    more = f", and {len(names) - _MOST_NAMED:,} more in `config.json`" if len(names) > _MOST_NAMED else ""
    flag = "`unfamiliar` is true for a picture unlike the training set; do not trust its scores."
    return _CARD.format(
        about=describe(model),
        version=VERSION,
        unfamiliar=flag if model.unfamiliar else LACKING,
        timm=_WITH_HEAD.format(activation=spec.activation, lacks=lacks) if has_head else _WITHOUT_HEAD,
        scores="\n".join(_scores(model, model_dir)) or "This model has not been evaluated.",
        classes=", ".join(map(as_code, names[:_MOST_NAMED])) + more,
    )


def _scores(model: Pretrained, model_dir: str) -> list[str]:
    lines = []
    for below in ("", "test"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            found = read_json(run_folder(model_dir) / "evaluation" / below / "metrics.json")
            if found["step"] == model.step and math.isfinite(found["mAP"]):
                interval = (
                    f" (95% interval {found['mAP_low']:.3f} to {found['mAP_high']:.3f})" if "mAP_low" in found else ""
                )
                lines.append(f"- mAP {found['mAP']:.3f}{interval} on {found['images']:,} `{found['split']}` images")
    return lines
