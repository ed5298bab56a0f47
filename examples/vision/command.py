"""Classifies photos with torchvision's ResNet-18, on a server that never sees them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import ResNet18_Weights, resnet18

import hemm_torch as hemm
from examples.mnist.inference import Costs
from examples.round_trip import round_trip
from examples.tracking import log_results, tracked
from examples.vision.photos import calibration_crops, load_photo, sample_photo

CHECKPOINT = "timm/resnet18.a1_in1k"
_SHOWN = 5


def run_command(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.vision", description=__doc__)
    add = parser.add_argument
    add("photos", nargs="*", type=Path, default=[sample_photo()], help="PNG, JPEG or WebP (default: a portrait)")
    add("--calibration", type=Path, metavar="DIR", help="photos that the server may see (default: some public ones)")
    add("--converted", type=Path, metavar="FILE", help="keeps the converted model for later runs")
    add("--output", type=Path, default=Path("outputs"), metavar="DIR", help="for MLflow's store")
    classify_photos(**vars(parser.parse_args(arguments)))


@torch.no_grad()
def classify_photos(photos: Sequence[Path], calibration: Path | None, converted: Path | None, output: Path) -> None:
    """Runs each photo encrypted, and prints its best classes beside PyTorch's."""
    images, net, setup = [load_photo(path) for path in photos], pretrained(), Costs()
    with tracked("vision", output, "resnet18") as store:
        with setup.timing("convert"):
            model = _converted(net, calibration, converted)
        print(str(model.plan).partition("Predicted: ")[2], flush=True)
        # In seconds, this refuses a photo that would leave the calibrated ranges.
        model.emulate(torch.cat(images))
        with setup.timing("keygen"):
            client = hemm.Client(model.spec)
        for path, image in zip(photos, images, strict=True):
            print(f"\n{path.name}", flush=True)
            logits, expected = round_trip(model, client, image, costs := Costs())[0], net(image)[0]
            print(f"{'Encrypted':<44}PyTorch")
            for ours, theirs in zip(_best_classes(logits), _best_classes(expected), strict=True):
                print(f"{ours:<44}{theirs}")
            print(f"Largest error of a logit: {(logits - expected).abs().max():.2g}\n{costs}", flush=True)
        print(f"\n{setup}")
        # Names and classes are private, and logits hold the decryption noise.
        log_results(parameters={"model": CHECKPOINT, "photos": len(photos)}, metrics=setup.as_metrics("setup"))
    print(f"Logged: mlflow ui --backend-store-uri {store}")


def pretrained() -> nn.Module:
    net: nn.Module = resnet18()
    net.load_state_dict(load_file(hf_hub_download(CHECKPOINT, "model.safetensors")))
    return net.eval()


def _converted(net: nn.Module, calibration: Path | None, file: Path | None) -> hemm.EncryptedModel:
    """Loads the model from `file` if that exists, and else converts it into that file."""
    if file and file.exists():
        if calibration:
            raise hemm.HemmError(f"{file} is calibrated already. Leave out --calibration, or name a new file.")
        model: hemm.EncryptedModel = hemm.load(file)
        return model
    crops = calibration_crops(calibration)
    model = hemm.convert(net, crops[:1], calibration=crops)
    if file:
        hemm.save(model, file)
    return model


def _best_classes(logits: Tensor) -> list[str]:
    names, (chances, classes) = ResNet18_Weights.DEFAULT.meta["categories"], logits.softmax(0).topk(_SHOWN)
    return [f"{chance:6.1%}  {names[number]}" for chance, number in zip(chances.tolist(), classes, strict=True)]
