"""`Model.evaluate`: the command of that name, on records or on a table."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resnet.api import calls, tables
from resnet.comm import world
from resnet.config.build import AnnotationSettings, BuildSettings, TableSettings
from resnet.config.declare import declarations
from resnet.config.inference import EvaluateConfig, WeightsSettings
from resnet.errors import UserError
from resnet.evaluation.activation import to_probability
from resnet.inference.evaluate import Evaluated, evaluate_model
from resnet.inference.selection import cuts_of, thresholds_as_json
from resnet.model.pretrained import Pretrained
from resnet.prepare import build

# These flags say how a table is read, so those of the fit hold for the next table too.
READING = {*declarations(AnnotationSettings), *declarations(TableSettings)} - {
    *("list", "dictionary", "class_num", "corrections", "single_label", "add_ancestors"),
    *("split_column", "sheet", "val_sheet", "format"),
}


class Evaluation(dict[str, Any]):
    """The content of metrics.json. Its key "classes" has a mapping for each row of classes.csv."""

    def __init__(self, found: Evaluated) -> None:
        super().__init__(found.metrics, classes=[row.as_mapping() for row in found.rows])
        self.thresholds = found.thresholds  # They were tuned on these pictures, and suit `predict` and `export`.

    @property
    def classes(self) -> Any:
        """The table of classes as a DataFrame. Only this needs pandas."""
        import pandas

        return pandas.DataFrame(self["classes"]).drop(columns="index").set_index("name")

    def __repr__(self) -> str:
        figures = (f"{key!r}: {value:.4g}" for key, value in self.items() if isinstance(value, int | float))
        return f"{{{', '.join(figures)}, 'classes': [...], ...}}"


def evaluate(model: Pretrained, model_dir: str, table: tables.Table, flags: Mapping[str, Any]) -> Evaluation:
    ranks, keywords = world.join(), dict(flags)
    if table is not None and ranks.size > 1:
        raise UserError("a table is evaluated on one rank; on several, build its records and give them as --data_dir")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if isinstance(given := keywords.get("thresholds"), Mapping):
            keywords["thresholds"], cuts = work / "thresholds.json", cuts_of(given, model)
            keywords["thresholds"].write_text(thresholds_as_json(to_probability(cuts), model, cuts))
        if table is not None:
            own = keywords.keys() & (declarations(BuildSettings).keys() - declarations(EvaluateConfig).keys() | READING)
            _build(model, table, {key: keywords.pop(key) for key in own}, work)
            keywords = {"data_dir": work / "records", "output": work / "results", "scores": "none"} | keywords
        refuse_changes(keywords)
        config = EvaluateConfig(**calls.as_flags(EvaluateConfig, keywords), model_dir=model_dir)
        found = evaluate_model(config, ranks, model)
    return Evaluation(found._replace(metrics=found.metrics | {"records": None}) if table is not None else found)


def refuse_changes(flags: Mapping[str, Any]) -> None:
    """A loaded model would ignore these."""
    if found := sorted(flags.keys() & declarations(WeightsSettings).keys()):
        raise UserError(f"{found[0]} belongs to the model, which is loaded already; see the keywords of load_model")


def _build(model: Pretrained, table: tables.Table, flags: Mapping[str, Any], work: Path) -> None:
    spec = model.spec
    keywords = {"list": table, "dictionary": spec.class_names, "class_num": spec.class_num, "split_column": "none"}
    keywords |= {"output": work / "records", "lossless": True, "channels": spec.conversion.channels or None}
    # The model's own conversion holds, whatever a survey of these pictures would choose.
    keywords |= {
        "bands": spec.conversion.picked_bands or None,
        "pixel_range": next(iter(dict(spec.conversion.ranges).values()), None),
    }
    build(BuildSettings(**calls.as_flags(BuildSettings, tables.with_files(keywords | dict(flags), work))))
