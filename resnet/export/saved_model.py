"""A SavedModel from encoded image bytes to scores."""

import json
from pathlib import Path

import tensorflow as tf

from resnet.errors import UserError
from resnet.export.description import DESCRIPTION, description
from resnet.export.graph_decoding import decode_upright
from resnet.export.graph_outputs import outputs_of
from resnet.images.views import ODD_AXIS, TURN_MARGIN, may_lie_on_side, on_side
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
        outputs = outputs_of(model, *_features_and_logits(network, images))
        top = tf.math.top_k(outputs["logits"], min(DEFAULT_TOP_K, spec.class_num)).indices
        top_scores = tf.gather(outputs["scores"], top, batch_dims=1)
        return outputs | {"top_names": tf.gather(module.class_names, top), "top_scores": top_scores}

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


def _features_and_logits(network: Network, files: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    spec = network.spec
    upright, sideways = (tf.TensorSpec([*each.eval_shape, 3], tf.uint8) for each in (spec, on_side(spec)))

    def view(data: tf.Tensor) -> tf.Tensor:
        return evaluation_view(decode_upright(data, spec.conversion), spec)

    if spec.view not in ODD_AXIS:
        return network.predict(tf.map_fn(view, files, fn_output_signature=upright))

    def views(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        image = decode_upright(data, spec.conversion)
        is_odd = may_lie_on_side(spec.view, tf.cast(tf.shape(image), tf.float32))
        other = tf.cond(
            is_odd, lambda: evaluation_view(image, on_side(spec)), lambda: tf.zeros(sideways.shape, "uint8")
        )
        return evaluation_view(image, spec), other, is_odd

    kinds = upright, sideways, tf.TensorSpec([], tf.bool)
    pixels, others, are_odd = tf.map_fn(views, files, fn_output_signature=kinds)
    count, odd = tf.size(files), tf.cast(tf.where(are_odd)[:, 0], tf.int32)
    transposed = tf.transpose(tf.cast(tf.gather(others, odd), tf.float32), [0, 2, 1, 3])
    batch = tf.concat([tf.cast(pixels, tf.float32), tf.reverse(transposed, [1]), tf.reverse(transposed, [2])], 0)
    features, logits = network.predict(batch)
    turned = logits[count:] - TURN_MARGIN
    return features[:count], tf.tensor_scatter_nd_max(logits[:count], tf.concat([odd, odd], 0)[:, None], turned)
