"""SigLIP's text tower, which puts a text in the same space as the backbone's embedding of a picture."""

import logging
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
import tokenizers

from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.files import retry
from resnet.model.backend import Backend, has_gpu
from resnet.model.folding import CompiledFolding, Folding
from resnet.model.kernels import library
from resnet.model.kernels.layers import CompiledLayers
from resnet.model.layers import PlainLayers
from resnet.model.matmul import tensor_float_32
from resnet.model.pretrained import hub, transformers
from resnet.model.pretrained.configs import Config
from resnet.model.pretrained.fitting import misfits
from resnet.model.structure import ShapeLayers, Symbol
from resnet.model.variables import Weights
from resnet.parts.backbones.transformers import encoder
from resnet.parts.layers import Layers, Tensor

log = logging.getLogger(__name__)
_TOKENIZER_FILE, _TOKENIZER_CONFIG_FILE = hub.TOKENIZER_FILES
_TOKENIZER_CLASS, _END = "SiglipTokenizer", "</s>"
# The normaliser in tokenizer.json keeps / < and >, but the model was trained without any of these.
# It also leaves a space at the end for a character without width, which SentencePiece does not.
_SPACES = "\u2581\u200b\u200c\u200d\u200e\u200f\ufeff"
_WITHOUT_PUNCTUATION = str.maketrans(_SPACES, " " * len(_SPACES), string.punctuation)
_WORDS, _POSITIONS = "embeddings.token_embedding/kernel", "embeddings.position_embedding/kernel"
_TEXTS_AT_ONCE = 24


class Outline(NamedTuple):
    """What is known of a text tower without loading it."""

    width: int  # of an embedding
    files: tuple[tuple[str, int, int], ...]  # Their paths, sizes and times of change tell one tower from another.

    @classmethod
    def read(cls, source: str) -> Self | None:
        config = hub.read_config(_file_of(source, hub.CONFIG_FILE))
        if config.get("model_type") != "siglip":
            return None
        paths = [_file_of(source, name).resolve() for name in (hub.WEIGHTS_FILE, hub.CONFIG_FILE)]
        settings = transformers.siglip_tower(config, "text_config", paths[0])
        files = tuple((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
        return cls(int(settings.get("projection_size") or settings["hidden_size"]), files)


class TextTower:
    """The logit that a text describes a picture is `scale` times the product of their embeddings, plus `bias`."""

    def __init__(self, config: Config, tensors: Weights, tokenizer: tokenizers.CompiledTokenizer) -> None:
        """`tensors` are as in transformers' file. A ValueError or the like means that the three do not fit."""
        self.scale = float(np.exp(tensors.pop("logit_scale").astype(np.float64).item()))
        self.bias = float(tensors.pop("logit_bias").item())
        weights = transformers.encoder_weights({name.removeprefix("text_model."): t for name, t in tensors.items()})
        self._words, self._positions = weights.pop(_WORDS).T, weights.pop(_POSITIONS).T
        self._projection = weights.pop("head/kernel"), weights.pop("head/bias")
        self._spec, self._weights = transformers.transformer_spec(config, weights), weights
        self._tokenizer, self._end = tokenizer, tokenizer.get_vocab()[_END]
        self._encode(shapes := ShapeLayers(), Symbol((len(self._positions), self._spec.width)))
        if problems := misfits(shapes.found.shapes, weights):
            raise ValueError(problems)
        if tokenizer.get_vocab_size() > len(self._words):
            raise ValueError(f"the tokenizer has {tokenizer.get_vocab_size()} tokens, and the model {len(self._words)}")

    @classmethod
    def load(cls, source: str) -> Self | None:
        """`source` is as for --pretrain_ckpt. None if it has no text tower, as our own checkpoints have not."""
        config = hub.read_config(_file_of(source, hub.CONFIG_FILE))
        if config.get("model_type") != "siglip":
            return None
        path = _file_of(source, hub.WEIGHTS_FILE)
        if not (tensors := hub.read_tensors(path, lambda name: name.startswith(transformers.TEXT_TENSORS))):
            return None
        transformers.check_config(settings := transformers.siglip_tower(config, "text_config", path), path)
        named = hub.read_config(_file_of(source, _TOKENIZER_CONFIG_FILE)).get("tokenizer_class", _TOKENIZER_CLASS)
        if named != _TOKENIZER_CLASS:
            log.warning("WARNING: the text tower of %s is not used, since its %s is not built here", source, named)
            return None
        tokenizer = _read_tokenizer(_file_of(source, _TOKENIZER_FILE))
        try:
            return cls(settings, tensors, tokenizer)
        except transformers.MALFORMED as error:
            raise UserError(
                f"{path} and the files beside it make no text tower ({type(error).__name__}: {error}); "
                "download the model again"
            ) from None

    def tokens(self, texts: Sequence[str]) -> np.ndarray:
        """Each text is cut or padded to the full length, as in training. It ends with at least one end token."""
        rows = np.full((len(texts), len(self._positions)), self._end)
        for row, text in zip(rows, texts, strict=True):
            # A name from a file name may hold bytes that are no UTF-8.
            plain = " ".join(text.encode(errors="ignore").decode().lower().translate(_WITHOUT_PUNCTUATION).split())
            found = self._tokenizer.encode(plain, add_special_tokens=False).ids[: len(row) - 1]
            row[: len(found)] = found
        return rows

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Rows of length 1, as float32 [texts, width]."""
        different, places = np.unique(self.tokens(texts), axis=0, return_inverse=True)
        kernels = None if has_gpu() else library.load(InferenceSettings().cpu_kernels)
        arguments = self._weights, ModelSpec.batch_norm_epsilon
        folding = CompiledFolding(kernels, *arguments) if kernels else Folding(*arguments)
        layers = (CompiledLayers if kernels else PlainLayers)(*arguments, Backend(kernels=kernels, folds=True))
        last = np.empty((len(different), self._spec.width), np.float32)
        with tensor_float_32(False):
            for first in range(0, len(different), _TEXTS_AT_ONCE):
                part = slice(first, first + _TEXTS_AT_ONCE)
                x = tf.constant(self._words[different[part]] + self._positions)
                last[part] = folding.run_network(self._encode, layers, x).numpy()[:, -1]
        rows = last @ self._projection[0] + self._projection[1]
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True))[places.reshape(-1)]

    def _encode(self, layers: Layers, x: Tensor) -> Tensor:
        assert self._spec.transformer
        return encoder(layers, x, self._spec.depth, self._spec.transformer, layers.gelu_tanh)


def _file_of(source: str, name: str) -> Path:
    if source.startswith("hf:"):
        return hub.download_file(source.removeprefix("hf:"), name)
    path = Path(source).expanduser()
    if path.is_dir():
        return path / name
    return path if name == hub.WEIGHTS_FILE else path.parent / name


def _read_tokenizer(path: Path) -> tokenizers.CompiledTokenizer:
    try:
        return tokenizers.Tokenizer.from_str(retry(path.read_bytes, f"read {path}").decode()).compile()
    except Exception as error:  # The library raises no class of its own.
        raise UserError(
            f"cannot read the tokenizer {path} ({error}); put the model's {_TOKENIZER_FILE} there, "
            "which `hf download` fetches with the rest"
        ) from None
