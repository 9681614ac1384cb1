"""Settings of `resnet review`."""

from dataclasses import dataclass

from resnet.config.declare import REQUIRED, setting
from resnet.config.execution import RankSettings
from resnet.config.inference import ScoringSettings
from resnet.config.shared import encoding_setting, overwrite_setting, plugins_setting


@dataclass(frozen=True, kw_only=True)
class ReviewConfig(RankSettings):
    """Review"""

    model_dir: str = setting(REQUIRED, "The folder of a `fit` or `train` run.")
    data_dir: str | None = setting(None, "The records to review. Default: those that the model was trained on.")
    with_test: bool = setting(False, "Review the test set too. Correcting it by a model's advice flatters that model.")
    max_records: int | None = setting(
        None, "Review a fixed random sample of at most this many records of each split.", at_least=2
    )
    suspects: int = setting(500, "The most labels to list; 0 lists none.", at_least=0, at_most=100_000)
    unlabelled: str | None = setting(None, "Folder of pictures without labels, from which to choose the next to label.")
    to_label: int = setting(100, "How many pictures to choose from --unlabelled.", at_least=1, at_most=1000)
    corrections: str | None = setting(
        None, "Corrections that the records do not have yet. They are not asked again, and the page saves them too."
    )
    encoding: str | None = encoding_setting("the corrections")
    output: str | None = setting(
        None, "Folder for the results. Default: the model folder, or here if there is none to write in."
    )
    overwrite: bool = overwrite_setting()
    plugins: str = plugins_setting()

    def scoring(self, model_dir: str) -> ScoringSettings:
        """The settings that read the weights in `model_dir` and the records as the run did."""
        return ScoringSettings(model_dir=model_dir, data_dir=self.data_dir, plugins=self.plugins)
