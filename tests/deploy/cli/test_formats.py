"""The files that people have: spreadsheets, images, and those of NumPy and PyTorch (cases 52 to 54)."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hemm_torch import HemmError
from hemm_torch.deploy.cli.arrays import write_arrays
from hemm_torch.deploy.cli.spreadsheets import read_csv
from hemm_torch.model.signature import as_tensor
from tests.deploy.cli.support import OUTPUTS, save
from tests.support import assert_matches

ENCRYPT = "--secret secret.hemm -o x.hemm"


def numbers(text):
    Path("x.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return as_tensor(read_csv(Path("x.csv")), "x.csv").tolist()


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize(
    "text",
    [
        "0.5,-2\n1e3,4.25",
        "\ufeff0.5,-2\r\n1000,4.25\r\n",
        "a;b\r\n0,5;-2\r\n;\r\n\r\n1000;4,25\r\n;\r\n",
        "sep=;\n0.5;-2\n1000;4.25",
        'Readings of 2024,,\n,,\n"a, in mm", b,\n"0,5", -2 ,\n1000,"4,25",\n',
        "Readings\n\n0.5\t-2\r1000\t4.25",
        ",a,b\n0,0.5,-2\n1,1000,4.25",
        ",,\n,a,b\n,.5,-2.0\n,+1000,4.25",
    ],
)
def test_a_table_as_people_save_it(text):
    assert numbers(text) == [[0.5, -2], [1000, 4.25]]


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no numbers"),
        ("1,2\n3,", "an empty cell in line 2, column 2"),
        ("1,2\n3,4,5", "an empty cell in line 1, column 3"),
        ("1,oops\n3,4", "text in line 1, column 2"),
        ("NA,NA\n3,4", "text in line 1"),
        ("1,2\n\n3%,4", "text in line 3, column 1"),
        ("1,234;2\n3;4", "decimals or thousands"),
        ("1.234;2\n3;4", "decimals or thousands"),
        ("0,5;1.200\n3;4", "another decimal mark"),
        ("0,1,2\n3,4,5", "header of pandas"),
        ("a,,c\n1,2,3", "no name for column 2"),
        ("a,b,c\n1,,3", "an empty cell in line 2, column 2"),
        ("1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_is_named(text, message):
    with pytest.raises(HemmError, match=message):
        numbers(text)


def test_columns_go_by_the_names_of_the_example_and_results_to_csv(shell, networks):
    x = torch.rand(2000, 6)
    np.savetxt("example.CSV", x, delimiter=",", header="a,b,c,d,e,f", comments="")
    rows = (f"someone;{';'.join(map(str, row[::-1]))}".replace(".", ",") for row in x.tolist())
    Path("other.csv").write_text("\n".join(["Name;F;E;D;C;B;A", *rows]))
    shell.prepare(options="--example example.CSV")
    result = np.loadtxt(shell.infer("other.csv", output="Y.CSV"), np.float32, delimiter=",")
    assert_matches(torch.from_numpy(result), networks["linear"](x))
    _, printed, _ = shell("decrypt y.hemm --secret secret.hemm")
    assert ("..." in printed, len(printed.splitlines())) == (False, 2000)
    Path("other.csv").write_text("a,b\n1,2")
    assert "lacks the column 'c'" in shell.error(f"encrypt other.csv {ENCRYPT}")


@pytest.mark.usefixtures("shell")
def test_several_results_get_a_header_that_no_spreadsheet_runs():
    write_arrays({"=1+1": torch.tensor([1, 2]), "y": torch.tensor([[0.1, 2], [3, 4]])}, Path("y.csv"))
    assert list(csv.reader(Path("y.csv").read_text().splitlines()))[:2] == [
        ["'=1+1", "y.0", "y.1"],
        ["1", "0.1", "2.0"],
    ]
    with pytest.raises(HemmError, match="rows differ"):
        write_arrays({"x": torch.ones(2), "y": torch.ones(3)}, Path("y.csv"))


def test_the_files_of_numpy_and_pytorch(shell, networks):
    x, net = torch.from_numpy(np.load("x.npy")), networks["Net"]().eval()
    torch.save(net.state_dict(), "weights.pth")
    torch.save(x, "x.pt")
    np.savez("x.npz", x)
    np.savetxt("x.csv", x, delimiter=",", header="a,b,c,d,e,f")
    Path("X.NPY").write_bytes(Path("x.npy").read_bytes())
    shell.prepare("networks.py:Net", "--weights weights.pth --example x.pt --calibration x.npz")
    for name in ("x.pt", "x.npz", "X.NPY", "x.csv"):
        assert_matches(torch.from_numpy(np.load(shell.infer(name))), net(x), 0.02)
    np.savez("objects.npz", np.array([{}]))
    assert "objects.npz cannot be read" in shell.error(f"encrypt objects.npz {ENCRYPT}")
    assert "no known format" in shell.error(f"encrypt networks.py {ENCRYPT}")


def test_images_take_the_models_channels_and_range(shell):
    pixels = torch.randint(256, (2, 4, 5, 3), dtype=torch.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image.numpy()).save(f"{number}.PNG")
    colour, grey = pixels.permute(0, 3, 1, 2).float(), pixels[:1, :, :, 0]
    Image.fromarray(grey[0].numpy().astype(np.uint16) * 257).save("deep.png")

    def read_as(example, files):
        save("example.npy", example)
        Path("secret.hemm").unlink(missing_ok=True)
        shell.prepare("torch:neg", "--example example.npy")
        return -torch.from_numpy(np.load(shell.infer(files)))

    assert_matches(read_as(colour / 255, "0.PNG 1.PNG"), colour / 255)
    assert_matches(read_as(pixels.float(), "1.PNG"), pixels[1:].float())
    assert_matches(read_as(grey.flatten(1) / 255, "deep.png"), grey.flatten(1) / 255)
    normalized = (colour / 255 - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.2
    assert_matches(read_as(normalized, "0.PNG --mean 0.4 0.5 0.6 --std 0.2"), normalized[:1])

    Image.new("RGB", (9, 9)).save("large.jpg")
    Image.new("RGBA", (5, 4)).save("clear.png")
    Path("broken.png").write_bytes(Path("0.PNG").read_bytes()[:60])
    for files, message in [
        ("0.PNG", "does not tell what the pixels"),
        ("0.PNG --mean 1 2", "one value, or one for each"),
        ("large.jpg", "has 9 × 9 pixels"),
        ("clear.png", "transparent"),
        ("broken.png", "cannot be read as an image"),
    ]:
        assert message in shell.error(f"encrypt {files} {ENCRYPT}")


def test_no_command_overwrites_the_code_of_the_network(shell):
    Path("own_network.py").write_text("from own_parts import net")
    Path("own_parts.py").write_text("import torch; net = torch.nn.Linear(6, 2)")
    os.link("own_network.py", "linked.py")
    before = {path: path.read_bytes() for path in Path().glob("*.py")}
    for network in ("own_network.py:net", "own_network:net"):
        for output in ("own_network.py", "./own_parts.py", "linked.py"):
            for outputs in (OUTPUTS.replace("model.hemm", output), OUTPUTS.replace("spec.hemm", output)):
                assert "would be overwritten" in shell.error(f"convert {network} --example x.npy {outputs}")
    assert {path: path.read_bytes() for path in before} == before
