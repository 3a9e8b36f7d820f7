"""ImageNet weights for the ResNet-18 backbone."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from ..errors import UserError, some
from .backbone import ResNet
from .boxes import Array

REPOSITORY = "timm/resnet18.a1_in1k"


def fetch() -> Path:
    """The weights in the Hugging Face cache, downloaded the first time."""
    from huggingface_hub import hf_hub_download  # Slow to import, and not needed with a local file.

    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except Exception as error:  # Each HTTP library that the hub has used raises errors of its own.
        raise UserError(
            f"could not download {REPOSITORY} ({error}). Pass its model.safetensors as --backbone-weights"
        ) from None


def load(resnet: ResNet, file: Path) -> None:
    """Fill `resnet` from a safetensors file with timm's or torchvision's names."""
    try:
        stored = load_file(file)
    except (OSError, SafetensorError, TypeError) as error:
        raise UserError(f"--backbone-weights must be a safetensors file, got {file}: {error}") from None
    arrays = dict(named_arrays(resnet))
    wrong = [
        name for name, array in arrays.items() if name not in stored or stored[name].shape != array.shape
    ]
    if wrong:
        raise UserError(
            f"{file} does not fit this recipe's ResNet. Missing or of another shape: {some(wrong)}"
        )
    for name, array in arrays.items():
        array[...] = stored[name]


def named_arrays(resnet: ResNet) -> Iterator[tuple[str, Array]]:
    layers = [("conv1", "bn1", resnet.stem)]
    for i, stage in enumerate(resnet.stages, 1):
        for j, block in enumerate(stage):
            at = f"layer{i}.{j}"
            layers += [(f"{at}.conv1", f"{at}.bn1", block.first), (f"{at}.conv2", f"{at}.bn2", block.second)]
            if block.shortcut is not None:
                layers.append((f"{at}.downsample.0", f"{at}.downsample.1", block.shortcut))
    for conv, bn, layer in layers:
        yield f"{conv}.weight", layer.conv.W.array
        yield f"{bn}.weight", layer.bn.gamma.array
        yield f"{bn}.bias", layer.bn.beta.array
        yield f"{bn}.running_mean", layer.bn.avg_mean
        yield f"{bn}.running_var", layer.bn.avg_var
