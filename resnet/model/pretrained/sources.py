"""Tell which kind of weights a path or name stands for."""

import os
from pathlib import Path

from resnet.checkpoints import file, folder
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.files import retry
from resnet.model.pretrained import hub, pytorch, tensorflow1, timm, transformers
from resnet.model.pretrained.fitting import OURS, Pretrained, check_network, fitted

_KINDS = (
    "our checkpoint or model folder, a TensorFlow 1 checkpoint, a model.safetensors of timm or transformers, or hf:NAME"
)


def load_weights(source: str | os.PathLike[str], plugged_in: ModelSpec | None = None) -> Pretrained:
    """Read a network and its weights; of our checkpoints, the averaged weights where there are any.

    A PyTorch file does not name its network. It is read as the backbone of `plugged_in`, if that is given.
    """
    source = os.fspath(source)
    if source.startswith("hf:"):
        return _read_safetensors(hub.download(source.removeprefix("hf:")), plugged_in)
    if not source:
        raise UserError(f"no weights are named; give {_KINDS}")
    path = Path(source).expanduser()
    try:
        return retry(lambda: (_read_folder if path.is_dir() else _read_file)(path, plugged_in), f"read {path}")
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path} ({error.strerror}); check the path") from None


def _read_folder(path: Path, plugged_in: ModelSpec | None) -> Pretrained:
    if checkpoint := folder.read_newest(path):
        return _ours(checkpoint, path)
    if prefix := tensorflow1.find_prefix(path):
        return tensorflow1.read_bundle(prefix)
    if (path / hub.WEIGHTS_FILE).is_file():
        return _read_file(path / hub.WEIGHTS_FILE, plugged_in)
    if (path / folder.BEST).is_file():
        raise UserError(f"{path} holds only its best checkpoint; name {path / folder.BEST}, or give --checkpoint=best")
    raise UserError(f"{path} holds no checkpoint; give {_KINDS}")


def _read_file(path: Path, plugged_in: ModelSpec | None) -> Pretrained:
    if prefix := tensorflow1.find_prefix(path):
        return tensorflow1.read_bundle(prefix)
    if not path.exists():
        raise UserError(f"{path} does not exist; give {_KINDS}")
    if file.is_checkpoint(path):
        return _ours(file.read(path), path)
    with path.open("rb") as opened:
        is_safetensors = opened.read(9)[8:] == b"{"
    if is_safetensors:
        return _read_safetensors(path, plugged_in)
    if path.suffix in (".pth", ".pt", ".bin"):
        raise UserError(f"{path} is a PyTorch pickle, which could run code; save it with safetensors.torch.save_file")
    raise UserError(f"{path} is damaged or no checkpoint; give {_KINDS}")


def _read_safetensors(path: Path, plugged_in: ModelSpec | None) -> Pretrained:
    if plugged_in:
        return pytorch.read_backbone(path, plugged_in)
    config = hub.read_config(path.with_name(hub.CONFIG_FILE))
    is_timms = "model_type" not in config or "pretrained_cfg" in config
    return (timm if is_timms else transformers).read_model(path, config)


def _ours(checkpoint: file.Checkpoint, path: Path) -> Pretrained:
    check_network(checkpoint, str(path))
    weights = fitted(checkpoint.spec, checkpoint.model_weights(), str(path))
    return Pretrained(checkpoint.spec, weights, OURS, checkpoint.step, is_zero_shot=file.ZERO_SHOT in checkpoint.state)
