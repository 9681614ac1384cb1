"""Run a float backbone on sample pictures, one at a time, and note how large its values get."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, MinMaxCalibrater, TensorsData

from resnet.errors import UserError
from resnet.export.onnx_model import PLANES

Samples = Callable[[], Iterator[np.ndarray]]  # each call gives the same batches of one picture's normalised planes


def open_session(model: bytes | str, threads: int) -> onnxruntime.InferenceSession:
    """Left to itself, ONNX Runtime starts a thread for each core of the node, whatever the job was given."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding needs the cores too
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def channel_statistics(
    model: onnx.ModelProto, values: Sequence[str], samples: Samples, threads: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """For each value, its channels' largest magnitudes, and its mean over the pictures."""
    model.graph.output.extend(onnx.ValueInfoProto(name=value) for value in values)
    session = open_session(model.SerializeToString(), threads)
    del model.graph.output[-len(values) :]
    peaks: dict[str, np.ndarray] = {}
    means: dict[str, np.ndarray] = {}
    for count, planes in enumerate(samples(), start=1):
        for value, found in zip(values, session.run(values, {PLANES: planes}), strict=True):
            axes = (0, 2, 3) if found.ndim == 4 else tuple(range(found.ndim - 1))
            peaks[value] = np.maximum(peaks.get(value, 0), np.abs(found).max(axis=axes))
            if not np.isfinite(peaks[value]).all():
                raise UserError("the model computes values that are not finite; export an earlier --checkpoint")
            means[value] = means.get(value, 0) + (found[0] - means.get(value, 0)) / count
    return peaks, means


def calibrate(model: onnx.ModelProto, operators: Sequence[str], samples: Samples, threads: int) -> TensorsData:
    """The least and the greatest of each value. Clipping the rare large ones would cost more than it gains."""

    class Calibrater(MinMaxCalibrater):
        def create_inference_session(self) -> None:
            self.infer_session = open_session(self.augmented_model_path, threads)

    class Reader(CalibrationDataReader):
        feeds = ({PLANES: planes} for planes in samples())

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    try:
        with tempfile.TemporaryDirectory(prefix="resnet-int8-") as folder:
            onnx.save(model, path := Path(folder, "float.onnx"))
            calibrater = Calibrater(path, operators, str(Path(folder, "measuring.onnx")))
            calibrater.augment_graph()
            calibrater.create_inference_session()
    except OSError as error:
        raise UserError(
            f"cannot write a temporary copy of the model ({error.strerror}); set TMPDIR to a folder with room"
        ) from None
    calibrater.collect_data(Reader())
    return calibrater.compute_data()
