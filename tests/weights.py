"""Checkpoints and records for the tests of reading and using models."""

import json

import pytest
import safetensors.numpy
import tensorflow as tf
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from resnet.checkpoints import file, folder
from resnet.model.pretrained import load_weights
from tests.model import source_outputs


def from_the_hub(source):
    """Skip only if the hub's own client can neither reach the weights nor find them cached. None of our errors skip."""
    name = source.removeprefix("hf:")
    try:
        hf_hub_download(name if "/" in name else f"timm/{name}", "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip(f"needs {name} from the Hugging Face hub, which cannot be reached")
    return load_weights(source)


def write_siglip(folder, **text_settings):
    """Both towers of a tiny SigLIP with random weights, for pictures of 32 px. Its tokens are letters."""
    stored = json.loads(source_outputs.STORED.read_text())["siglip"]
    vision, letters = stored["config"]["vision_config"], "\u2581abcdefghijklmnopqrstuvwxyz0123456789"
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *letters)]
    shapes = {name: shape for name, shape in stored["shapes"].items() if name.startswith("vision_model.")}
    text = {name.removeprefix("vision_model."): shape for name, shape in shapes.items() if ".encoder." in name}
    text |= {"embeddings.token_embedding.weight": [len(pieces), 12], "embeddings.position_embedding.weight": [32, 12]}
    text |= {"final_layer_norm.weight": [12], "final_layer_norm.bias": [12], "head.weight": [12, 12], "head.bias": [12]}
    shapes |= {f"text_model.{name}": shape for name, shape in text.items()} | {"logit_scale": [1], "logit_bias": [1]}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Metaspace", "replacement": letters[0], "prepend_scheme": "always", "split": True},
        "model": {"type": "Unigram", "unk_id": 2, "vocab": pieces},
    }
    files = {
        "config": {"model_type": "siglip", "vision_config": vision, "text_config": vision | text_settings},
        "preprocessor_config": {"size": {"height": 32, "width": 32}},
        "tokenizer": tokenizer,
    }
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(source_outputs.seeded(shapes), folder / "model.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_bundle(prefix, arrays):
    """A name-keyed checkpoint, written by the op behind TensorFlow 1's Saver."""
    names = list(arrays)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=names,
        shape_and_slices=[""] * len(names),
        tensors=[tf.constant(arrays[name]) for name in names],
    )
    return prefix


def save_as_the_original_does(prefix, arrays, step):
    """Slower than `write_bundle`, and with the step in its name, a graph and a state file."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        feeds = {}
        for name, value in arrays.items():
            initial = tf.compat.v1.placeholder(value.dtype, value.shape)
            tf.compat.v1.Variable(initial, name=name, use_resource=False)
            feeds[initial] = value
        session.run(tf.compat.v1.global_variables_initializer(), feeds)
        return tf.compat.v1.train.Saver().save(session, str(prefix), global_step=step)


def write_checkpoint(model_dir, spec, weights, step=7):
    model_dir.mkdir(parents=True, exist_ok=True)
    tensors = {file.MODEL + name: value for name, value in weights.items()}
    file.write(folder.path_for(model_dir, step), file.Checkpoint(spec, step, tensors))
    return model_dir


def write_records(folder, samples):
    """The original's records, from (encoded image, class number or a confidence for each class)."""
    folder.mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / "0.tfrecords")) as writer:
        for image, label in samples:
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(image)
            if isinstance(label, int):
                example.features.feature["label"].int64_list.value.append(label)
            else:
                example.features.feature["label"].bytes_list.value.append(label.astype("<f4").tobytes())
            writer.write(example.SerializeToString())
