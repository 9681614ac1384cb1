"""A LiteRT model for phones, from one picture at the model's own size to scores. Imports TensorFlow."""

import contextlib
import io
import json
import zipfile

import tensorflow as tf

from resnet.errors import UserError
from resnet.export.description import description
from resnet.export.graph_outputs import outputs_of
from resnet.inference.outputs import one_line
from resnet.inference.weights import class_names
from resnet.model.architectures import describe_network
from resnet.model.network import Network
from resnet.model.pretrained import Pretrained


def build_litert(model: Pretrained) -> bytes:
    network, module = Network(model.spec, model.weights), tf.Module()
    module.weights = list(network.variables.values())

    @tf.function(input_signature=[tf.TensorSpec([1, *model.spec.eval_shape, 3], tf.uint8, "images")], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return outputs_of(model, *network.predict(tf.cast(images, tf.float32)))

    converter = tf.lite.TFLiteConverter.from_concrete_functions([serve.get_concrete_function()], module)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            file = io.BytesIO(converter.convert())
    except Exception as error:  # The converter's class of errors is not public.
        reason = next((line for line in str(error).splitlines() if "error" in line), type(error).__name__)
        raise UserError(
            f"TensorFlow cannot convert {describe_network(model.spec)} to LiteRT ({reason[-200:]}); export a SavedModel"
        ) from error
    # LiteRT's tools look for a model's own files in a zip archive at its end.
    with zipfile.ZipFile(file, "a") as archive:
        labels = "".join(f"{one_line(name)}\n" for name in class_names(model.spec))
        archive.writestr(zipfile.ZipInfo("labels.txt"), labels.encode(errors="replace"))
        archive.writestr(zipfile.ZipInfo("resnet.json"), json.dumps(description(model)))
    return file.getvalue()
