"""The client's commands: `keygen`, `encrypt` and `decrypt`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from time import perf_counter

from hemm_torch.backends.registry import backend_names
from hemm_torch.client.client import Client
from hemm_torch.core import HemmError, duration, size
from hemm_torch.core.progress import progress
from hemm_torch.deploy.cli import arrays, places
from hemm_torch.deploy.cli.command import Command, Report
from hemm_torch.deploy.cli.images import Pixels
from hemm_torch.deploy.cli.inputs import SUFFIXES, Expected, read_inputs
from hemm_torch.formats.disk import require_writable
from hemm_torch.model.module import EncryptedModel
from hemm_torch.model.signature import plain
from hemm_torch.model.spec import Spec


def _keygen_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", metavar="SPEC", help="a spec file, or an MLflow URI such as models:/name/1")
    add("--secret", type=Path, required=True, metavar="FILE", help="for the secret key, which stays with you")
    add("--keys", type=Path, required=True, metavar="FILE", help="for the public keys, which the server needs")
    add("--overwrite", action="store_true", help="replace the secret's file, and lose all that is encrypted under it")
    add("--backend", choices=backend_names(), help="default: the spec's. With tenseal, Microsoft SEAL makes the keys")
    add("--security", type=int, choices=(128, 192, 256), default=128, help="the least to accept (default: 128)")
    add("--insecure", action="store_true", help="accept a simulated or insecure spec, for tests")


def _keygen(arguments: Namespace) -> Report:
    places.check_outputs(arguments.keys, inputs=[arguments.spec], secret=arguments.secret)
    require_writable(arguments.secret, secret=True, overwrite=arguments.overwrite)
    if not isinstance(spec := places.load_spec(arguments.spec), Spec):
        raise HemmError(f"{arguments.spec} is a hybrid's, whose client runs part of the network. Use hemm.hybrid.")
    start = perf_counter()
    with progress("Making keys"):
        client = Client(spec, security=arguments.security, backend=arguments.backend, insecure=arguments.insecure)
    seconds = perf_counter() - start
    with progress("Writing the secret"):
        client.save_secret(arguments.secret, overwrite=arguments.overwrite)
    places.save(client.public_keys, arguments.keys)
    written = arguments.keys.stat().st_size
    return Report(
        f"Made keys in {duration(seconds)}. Keep {arguments.secret} to yourself, and give {arguments.keys} "
        f"({size(written)}) to the server.",
        {"secret": str(arguments.secret), "keys": str(arguments.keys), "bytes": written, "seconds": seconds},
    )


def _encrypt_arguments(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("inputs", type=Path, nargs="*", default=[], metavar="INPUT", help=f"the inputs, as {', '.join(SUFFIXES)}")
    what("--model", metavar="MODEL", help="encrypt its weights instead; it needs convert --encrypt-weights")
    under = parser.add_mutually_exclusive_group(required=True).add_argument
    under("--secret", type=Path, metavar="FILE", help="the secret key")
    under("--keys", type=Path, metavar="FILE", help="or the public keys, which give larger ciphertexts")
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--out-of-range", choices=("raise", "clip"), default="raise", help="for inputs past the allowed range")
    add("--insecure", action="store_true", help="accept simulated or insecure public keys, for tests")
    Pixels.add_arguments(parser)


def _encrypt(arguments: Namespace) -> Report:
    read = [*arguments.inputs, arguments.model, arguments.secret, arguments.keys]
    places.check_outputs(arguments.output, inputs=read)
    holder = places.load_client(arguments.secret) if arguments.secret else places.load(arguments.keys, "keys")
    if holder.spec.signature is None:
        raise HemmError("These are general keys, which serve no model. Make keys from a spec with `hemm-torch keygen`.")
    signature = holder.spec.user_signature
    if arguments.model:
        if not isinstance(model := places.load_model(arguments.model), EncryptedModel):
            raise HemmError(f"{arguments.model} is a hybrid's, whose weights stay plain. Give a whole model.")
        start = perf_counter()
        with progress("Encrypting the weights"):
            encrypted = model.encrypt_weights(holder.public_keys if isinstance(holder, Client) else holder)
    else:
        values = read_inputs(arguments.inputs, Pixels.of(arguments), Expected.by_spec(holder.spec))
        # The report names the plain inputs.
        marked = {key: plain(x) if key in signature.plain else x for key, x in values.items()}
        options = {"out_of_range": arguments.out_of_range} | (
            {"insecure": arguments.insecure} if arguments.keys else {}
        )
        start = perf_counter()
        with progress("Encrypting"):
            encrypted = signature.call(partial(holder.encrypt, **options), marked)
    report = places.saved(encrypted, arguments.output, "Encrypted", perf_counter() - start)
    readable = [] if arguments.model else list(signature.plain)
    note = f" The inputs {readable} are plain, and the server can read them." if readable else ""
    return Report(report.text + note, {**report.data, "plain": readable})


def _decrypt_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="FILE", help="what `run` wrote")
    add("--secret", type=Path, required=True, metavar="FILE", help="the secret key")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .npy, .safetensors or .csv file (default: print the values)",
    )
    add("--out-of-range", choices=("raise", "nan"), default="raise", help="for rows that have left a range")


def _decrypt(arguments: Namespace) -> Report:
    output = arguments.output
    places.check_outputs(output, inputs=[arguments.input, arguments.secret])
    if output:
        arrays.suffix_among(output, arrays.WRITTEN)
    client = places.load_client(arguments.secret)
    encrypted = places.load_encrypted(arguments.input, client)
    with progress("Decrypting"):
        tensors = arrays.named_tensors(client.decrypt(encrypted, out_of_range=arguments.out_of_range))
    if output is None:
        values = {name: tensor.tolist() for name, tensor in tensors.items()}
        return Report(arrays.printed(tensors), {"values": values})
    arrays.write_arrays(tensors, output)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    return Report(f"Wrote {listed} to {output}.", {"output": str(output), "shapes": shapes})


KEYGEN = Command("keygen", "Make the keys that a model's spec asks for.", _keygen_arguments, _keygen)
ENCRYPT = Command("encrypt", "Encrypt the inputs of a model.", _encrypt_arguments, _encrypt)
DECRYPT = Command("decrypt", "Decrypt the result of a model.", _decrypt_arguments, _decrypt)
