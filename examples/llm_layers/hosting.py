"""The two halves of a language model: the server's has the linear layers, and the client's all the rest."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

import hemm_torch as hemm

EXAMPLE = torch.tensor([[1, 2]])


def split(checkpoint: str, folder: Path, head: bool) -> None:
    """Writes `server.hemm`, and a folder `client` with the tokenizer and the weights that stay with the client."""
    net: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    linear = [(name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Linear | Conv1D)]
    model = hemm.hybrid(net, EXAMPLE, [name for name, layer in linear if head or layer is not net.lm_head])
    for part in (net.config, net.generation_config, AutoTokenizer.from_pretrained(checkpoint)):
        part.save_pretrained(folder / "client")
    weights = {name: x.clone() for name, x in model.client_model.state_dict().items()}
    save_file(weights, folder / "client" / "weights.safetensors")
    hemm.save(model.server_model, folder / "server.hemm")


def host(checkpoint: str, folder: Path, head: bool, ready: Callable[[str], object]) -> None:
    if not (folder / "server.hemm").exists():
        print(f"Converting the linear layers of {checkpoint} into {folder}", flush=True)
        split(checkpoint, folder, head)
    hemm.serve(hemm.load(folder / "server.hemm"), port=0, ready=ready)


@contextmanager
def hosted(checkpoint: str, folder: Path, head: bool) -> Iterator[str]:
    """Runs the server in a process of its own, and yields its URL."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (server := context.Process(target=host, args=(checkpoint, folder, head, theirs.send))).start()
    theirs.close()
    try:
        try:
            url = ours.recv()
        except EOFError:
            raise hemm.HemmError("The server did not start; its error is above.") from None
        yield url
    finally:
        server.terminate()
        server.join()


def connected(folder: Path, url: str) -> tuple[hemm.HybridModel, Any]:
    """Returns the client's model and its tokenizer. The server's layers stay on the meta device, and take no memory."""
    with register_module_parameter_registration_hook(_on_meta):
        net: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "client"))  # type: ignore[no-untyped-call]
    net.load_state_dict(load_file(folder / "client" / "weights.safetensors"), strict=False, assign=True)
    net.generation_config, server = GenerationConfig.from_pretrained(folder / "client"), hemm.connect(url)
    model = hemm.hybrid(net.eval(), EXAMPLE, list(server.specs), server=server)
    return model, AutoTokenizer.from_pretrained(folder / "client")


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"))
