"""A SavedModel from encoded image bytes to scores."""

import json
from pathlib import Path

import tensorflow as tf

from resnet.errors import UserError
from resnet.inference.export.description import description
from resnet.inference.export.folder import DESCRIPTION
from resnet.inference.export.graph_decoding import decode_upright
from resnet.inference.selection import DEFAULT_TOP_K
from resnet.inference.weights import class_names
from resnet.inputs.viewing import evaluation_view
from resnet.model.network import Network
from resnet.model.pretrained import Pretrained


def write_saved_model(model: Pretrained, folder: Path) -> None:
    spec, network = model.spec, Network(model.spec, model.weights)
    module = tf.Module()
    module.weights = list(network.variables.values())
    with tf.device("CPU"):
        module.class_names = tf.Variable(class_names(spec), trainable=False)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "images")], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.map_fn(
            lambda data: evaluation_view(decode_upright(data, spec.rendering), spec),
            images,
            fn_output_signature=tf.TensorSpec([*spec.eval_shape, 3], tf.uint8),
        )
        features, logits = network.predict(pixels)
        scores = tf.nn.softmax(logits) if spec.activation == "softmax" else tf.sigmoid(logits)
        top = tf.math.top_k(logits, min(DEFAULT_TOP_K, spec.class_num)).indices
        return {
            "scores": scores,
            "logits": logits,
            "features": features,
            "top_names": tf.gather(module.class_names, top),
            "top_scores": tf.gather(scores, top, batch_dims=1),
        }

    names = tf.function(lambda: {"class_names": tf.identity(module.class_names)}, [], autograph=False)
    module.__call__ = serve
    try:
        tf.saved_model.save(module, str(folder), {"serving_default": serve, "class_names": names})
    except UnicodeEncodeError:
        raise UserError(f"TensorFlow cannot write in {folder.parent}, whose name is not UTF-8; use another") from None
    except tf.errors.OpError as error:
        raise UserError(f"cannot write the SavedModel ({error.message.splitlines()[0]}); check the disk") from None
    (folder / DESCRIPTION).parent.mkdir(exist_ok=True)
    (folder / DESCRIPTION).write_text(json.dumps(description(model)))
