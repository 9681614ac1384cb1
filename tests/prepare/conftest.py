import logging

import pytest

from tests.data_support import built, save_pictures


@pytest.fixture
def read(tmp_path, caplog):
    """Build from a label file beside a.jpg, b.jpg and c.jpg. `known` adds the dictionary cat, dog, owl."""
    caplog.set_level(logging.INFO, "resnet")
    folder = tmp_path / "set"
    save_pictures(folder, ["a.jpg", "b.jpg", "c.jpg"])
    (tmp_path / "names.txt").write_text("cat\ndog\nowl\n")

    def build_from(content, name="labels.csv", known=True, **settings):
        if content is not None:
            (folder / name).write_text(content)
        dictionary = tmp_path / "names.txt" if known else None
        return built(folder / name, tmp_path / "out", dictionary=dictionary, overwrite=True, workers=1, **settings)

    return build_from
