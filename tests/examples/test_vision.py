"""The vision example, on a small network in place of the pretrained one."""

from functools import partial

import mlflow
import pytest
import torch
from PIL import Image
from torch import nn

import hemm_torch as hemm
from examples.pictures import UnusableImageError
from examples.vision import command, photos

SIZE = 16


@pytest.fixture
def portrait():
    with Image.open(photos.sample_photo()) as photo:
        return photo.resize((64, 75))


def test_a_photo_gets_pytorchs_classes(tmp_path, monkeypatch, capsys, mlflow_store, portrait):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 6)
    net = nn.Sequential(*layers).eval()
    net[-1].bias.data = torch.arange(6.0)
    monkeypatch.setattr(command, "pretrained", lambda: net)
    monkeypatch.setattr(command, "load_photo", partial(photos.load_photo, size=SIZE))
    monkeypatch.setattr(command, "calibration_crops", partial(photos.calibration_crops, size=SIZE, count=12))
    portrait.save(path := tmp_path / "my-aunt.webp")
    arguments = [str(path), "--output", str(tmp_path), "--converted", str(tmp_path / "model")]

    command.run_command(arguments)
    ranking = capsys.readouterr().out.partition("PyTorch\n")[2].splitlines()[:5]
    assert [line[8:44].strip() for line in ranking] == [line[52:] for line in ranking]
    assert "electric ray" in ranking[0]
    (run,) = mlflow.search_runs(experiment_names=["vision"], output_format="list")
    assert run.data.metrics["setup/convert_seconds"] > 0
    assert "aunt" not in str(run.data)
    with pytest.raises(hemm.HemmError, match="calibrated already"):
        command.run_command([*arguments, "--calibration", str(tmp_path)])


def test_a_photo_is_read_however_it_was_saved(tmp_path, portrait):
    exif = Image.Exif()
    exif[0x0112] = 6
    portrait.save(tmp_path / "plain.png")
    portrait.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.JPG", exif=exif, quality=95)
    portrait.convert("CMYK").save(tmp_path / "print.jpeg", quality=95)
    portrait.convert("RGBA").save(tmp_path / "alpha.png")
    expected = photos.load_photo(tmp_path / "plain.png", SIZE)
    for name in ("turned.JPG", "print.jpeg", "alpha.png"):
        torch.testing.assert_close(photos.load_photo(tmp_path / name, SIZE), expected, atol=0.4, rtol=0)
    assert photos.calibration_crops(tmp_path, SIZE, 2).shape == (4, 3, SIZE, SIZE)


def test_what_is_no_photo_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("no picture")
    with pytest.raises(UnusableImageError, match="not a PNG"):
        photos.load_photo(tmp_path / "notes.txt")
    with pytest.raises(UnusableImageError, match="holds no"):
        photos.calibration_crops(tmp_path)
