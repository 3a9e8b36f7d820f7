"""ImageNet weights for the backbone."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError
from .backbone import ResNet
from .boxes import Array

REPOSITORY, BOTTLENECK_REPOSITORY = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"


def fetch(bottleneck: bool = False) -> Path:
    """The weights in the Hugging Face cache, downloaded the first time."""
    from huggingface_hub import hf_hub_download  # Slow to import, and not needed with a local file.

    repository = BOTTLENECK_REPOSITORY if bottleneck else REPOSITORY
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # Each HTTP library that the hub has used raises errors of its own.
        raise UserError(
            f"could not download {repository} ({error}). Pass its model.safetensors as --backbone-weights"
        ) from None


def load(resnet: ResNet, file: Path) -> None:
    """Fill `resnet` from a safetensors file with timm's or torchvision's names."""
    stored, arrays = read_safetensors(file, "--backbone-weights"), dict(named_arrays(resnet))
    check_fit(file, stored, arrays, "this backbone")
    # ResNet-34 has every key of ResNet-18.
    blocks = {tuple(name.split(".")[:2]) for name in arrays}
    if surplus := [
        n for n in sorted(stored) if n.startswith("layer") and tuple(n.split(".")[:2]) not in blocks
    ]:
        raise UserError(f"{file} does not fit this backbone, which has no {surplus[0]}")
    for name, array in arrays.items():
        array[...] = stored[name]


def read_safetensors(file: Path, what: str) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(file)
    except (OSError, SafetensorError, TypeError) as error:
        raise UserError(f"{what} must be a safetensors file, got {file}: {error}") from None


def check_fit(file: Path, stored: dict[str, Array], wanted: dict[str, Array], what: str) -> None:
    for name, array in wanted.items():
        if name not in stored or stored[name].shape != array.shape:
            got = stored[name].shape if name in stored else "no such key"
            raise UserError(
                f"{file} does not fit {what}: {name} must have the shape {array.shape}, got {got}"
            )


def named_arrays(resnet: ResNet) -> Iterator[tuple[str, Array]]:
    layers = [("conv1", "bn1", resnet.stem)]
    for i, stage in enumerate(resnet.stages, 1):
        for j, block in enumerate(stage):
            at = f"layer{i}.{j}"
            own = [block[name] for name in ("first", "second", "third") if hasattr(block, name)]
            layers += [(f"{at}.conv{n}", f"{at}.bn{n}", layer) for n, layer in enumerate(own, 1)]
            if block.shortcut is not None:
                layers.append((f"{at}.downsample.0", f"{at}.downsample.1", block.shortcut))
    for conv, bn, layer in layers:
        yield f"{conv}.weight", layer.conv.W.array
        yield f"{bn}.weight", layer.bn.gamma.array
        yield f"{bn}.bias", layer.bn.beta.array
        yield f"{bn}.running_mean", layer.bn.avg_mean
        yield f"{bn}.running_var", layer.bn.avg_var
