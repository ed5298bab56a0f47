import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageOps

import models
from examples.mnist import client as mnist_client
from examples.mnist import demo as mnist_demo
from examples.mnist.image_file import load_digit
from examples.mnist.options import parse_options
from examples.pictures import UnusableImageError
from models.digits import agreement, bundled_digits
from models.train import without

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def digits():
    return bundled_digits()


@pytest.fixture(scope="module")
def drawings(digits):
    """For each class, the strokes of the digit that the cnn is surest of, light on dark."""
    surest = models.load("cnn")(digits.images[:300]).log_softmax(1).argmax(0)
    assert digits.labels[surest].tolist() == list(range(10))
    return [Image.fromarray((image[0] * 255).byte().numpy()) for image in digits.images[surest]]


def painted(strokes, ink, paper):
    strokes = strokes.resize((200, 200), Image.Resampling.BICUBIC)
    return Image.composite(Image.new("RGB", strokes.size, ink), Image.new("RGB", strokes.size, paper), strokes)


def cut_out(strokes, ink):
    image = Image.new("RGBA", strokes.size, ink)
    image.putalpha(strokes)
    return image


def pasted(image, background, corner):
    background.paste(image, corner)
    return background


def photographed(strokes):
    page = pasted(painted(strokes, "#223", "#ccb"), Image.new("RGB", (1500, 600), "#ccb"), (1100, 50))
    shading = np.linspace(-15, 15, page.width)[:, None]
    grain = np.random.default_rng(0).normal(0, 4, (page.height, page.width, 1))
    image = Image.fromarray((np.asarray(page) + shading + grain).clip(0, 255).astype(np.uint8))
    ImageDraw.Draw(image).rectangle((40, 500, 42, 502), "#223")
    return image


VARIANTS = {
    "light_on_dark.png": lambda strokes: strokes,
    "dark_on_light.jpg": lambda strokes: painted(strokes, "black", "white"),
    "equally_bright_colours.png": lambda strokes: painted(strokes, "#f00", "#008200"),
    "cmyk.jpg": lambda strokes: painted(strokes, "navy", "ivory").convert("CMYK"),
    "palette.png": lambda strokes: painted(strokes, "blue", "yellow").quantize(8),
    "one_bit.png": lambda strokes: painted(strokes, "black", "white").convert("1", dither=Image.Dither.NONE),
    "sixteen_bit.png": lambda strokes: Image.fromarray(60_000 - np.asarray(strokes).astype(np.uint16) * 200),
    "black_on_transparent.png": lambda strokes: cut_out(strokes, "black"),
    "white_on_transparent.png": lambda strokes: cut_out(strokes, "white"),
    "card_on_transparent.png": lambda strokes: pasted(
        painted(strokes, "black", "white"), Image.new("RGBA", (500, 400)), (30, 90)
    ),
    "closely_cropped.png": lambda strokes: ImageOps.invert(strokes.crop(strokes.getbbox())),
    "tiny.png": lambda strokes: strokes.resize((16, 16), Image.Resampling.LANCZOS),
    "photograph.jpg": photographed,
}


def predict(path):
    image = load_digit(path)
    assert (image.shape, image.dtype, image.min(), image.max()) == ((1, 1, 28, 28), torch.float32, 0, 1)
    return models.load("cnn")(image).argmax().item()


@pytest.mark.parametrize("name", VARIANTS)
def test_image_files_are_classified_right(name, drawings, tmp_path):
    for label, strokes in enumerate(drawings):
        VARIANTS[name](strokes).save(tmp_path / name)
        assert predict(tmp_path / name) == label


def test_a_sideways_photograph_is_turned_upright(drawings, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for label, strokes in enumerate(drawings):
        painted(strokes, "black", "white").rotate(90).save(tmp_path / "sideways.jpg", exif=exif)
        assert predict(tmp_path / "sideways.jpg") == label


def write_truncated_png(path):
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "cannot read"),
        (write_truncated_png, "cannot read"),
        (lambda path: path.write_text("seven"), "not a PNG or JPEG"),
        (lambda path: Image.new("RGB", (50, 50), "white").save(path), "blank"),
        (lambda path: Image.new("RGB", (1, 1)).save(path), "blank"),
        (lambda path: Image.new("RGBA", (50, 50)).save(path), "blank"),
    ],
    ids=["missing", "folder", "truncated", "text", "white", "one pixel", "transparent"],
)
def test_unusable_files_are_refused_by_name(write, complaint, tmp_path):
    write(tmp_path / "digit.png")
    with pytest.raises(UnusableImageError, match=complaint) as refusal:
        load_digit(tmp_path / "digit.png")
    assert "digit.png" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "least_accuracy"),
    [("cnn", 0.98), ("linear", 0.9), ("mlp", 0.97), ("deep-mlp", 0.97), ("pooling-cnn", 0.98)],
)
def test_shipped_weights_are_accurate_on_unseen_digits(name, least_accuracy, digits):
    assert agreement(models.load(name)(digits.images).argmax(1), digits.labels) >= least_accuracy


def test_training_leaves_out_held_out_digits(digits):
    assert torch.equal(without(digits[:30], digits[20:50]).images, digits.images[:20])


def run_demo(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    command = [sys.executable, "-m", "examples.mnist", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_demo_classifies_draws_and_logs(drawings, tmp_path):
    painted(drawings[7], "black", "white").save(tmp_path / "seven.jpg")
    demo = run_demo("--batch-size", 8, "--image", tmp_path / "seven.jpg", "--output", tmp_path)

    assert demo.returncode == 0, demo.stderr
    assert "prediction: 7 (PyTorch: 7)" in demo.stdout
    assert (tmp_path / "mnist.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in (tmp_path / "mlflow-artifacts").rglob("*.*")] == ["plan.txt"]
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        metrics = dict(store.execute("SELECT key, value FROM metrics"))
        parameters = dict(store.execute("SELECT key, value FROM params"))
    assert metrics["batch/agreement"] == 1
    assert metrics["batch/request_bytes"] > 0
    assert metrics["seconds_by_kind/linear"] > 0
    assert parameters["plan/security"] == "128"
    assert (parameters["backend"], parameters["digits"]) == ("native", "8")


@pytest.mark.usefixtures("mlflow_store")
def test_demo_encrypts_the_weights(monkeypatch, tmp_path):
    logged = {}
    monkeypatch.setattr(mnist_demo, "log_results", lambda *_, **run: logged.update(run))
    monkeypatch.setattr(sys, "argv", ["mnist", "--encrypt-weights", "--output", str(tmp_path)])
    options = parse_options()
    assert options.batch_size == 64

    mnist_demo.run_demo(replace(options, batch_size=1))
    assert logged["metrics"]["batch/agreement"] == 1
    assert logged["artifacts"] == [tmp_path / "mnist.png"]
    assert logged["metrics"]["setup/model_bytes"] > logged["metrics"]["batch/request_bytes"]


def test_demo_refuses_a_missing_image_in_one_line(tmp_path):
    demo = run_demo("--image", tmp_path / "missing.png", "--output", tmp_path)
    assert demo.returncode == 1
    assert demo.stderr.splitlines() == [f"error: cannot read {tmp_path / 'missing.png'}: No such file or directory"]


def test_the_client_and_the_server_run_as_two_processes(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HEMM_TORCH_TOKEN", "sesame")
    command = [sys.executable, "-m", "examples.mnist.server", "--port", "0", "--keys", tmp_path]
    root = Path(models.__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
            monkeypatch.setattr(
                sys, "argv", ["client", "--url", url, "--digits", "3", "--secret", f"{tmp_path}/secret"]
            )
            mnist_client.main()
            mnist_client.main()
        finally:
            server.terminate()
    readings = re.findall(r"A (\d) is read as (\d)", capsys.readouterr().out)
    assert [label == read for label, read in readings] == [True] * 6
    assert len(list(tmp_path.glob("*.keys"))) == 1
