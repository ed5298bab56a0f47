"""The examples' command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from examples.llm_layers.blocks import BLOCKS, run_blocks
from examples.llm_layers.chat import SMOLLM, chat
from examples.llm_layers.generation import generate_text
from examples.llm_layers.names import BERT_NER, Names, find_names
from examples.llm_layers.sentiment import DISTILBERT, Sentiment, classify_sentences
from examples.llm_layers.vision import classify_digits
from examples.mnist.options import positive

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REVIEW = "It starts slowly, but by the end I did not want it to stop."
LETTER = (
    "I am writing to you in confidence about the papers that we found last winter in my aunt's house in Edinburgh. "
    "Among them are three letters from Charles Darwin to Joseph Hooker, and a notebook that seems to describe the "
    "voyage from Plymouth to Chile. A friend at the Royal Society thinks that they are genuine, and the British "
    "Library has asked to see them before the summer. An American collector from Chicago has made an offer too, but "
    "my brother would rather give them to the University of Glasgow. Please tell nobody until we have met in "
    "Manchester next week and decided together what to do."
)


def run_command(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    options["output"].mkdir(parents=True, exist_ok=True)
    options.pop("run")(**options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.llm_layers", description="Encrypted transformer layers.")
    examples = parser.add_subparsers(required=True, metavar="EXAMPLE")

    vit = examples.add_parser("vit", help="classify encrypted digits with a vision transformer; downloads nothing")
    vit.set_defaults(run=classify_digits)
    vit.add_argument("--digits", dest="count", type=positive, default=16, metavar="N", help="default: 16")
    vit.add_argument("--data", type=Path, metavar="DIR", help="take the test set from torchvision's MNIST folder")

    bert = examples.add_parser("bert", help="run a pretrained encoder layer, and each of its blocks, on a sentence")
    bert.set_defaults(run=run_blocks)
    bert.add_argument("--model", dest="checkpoint", default=MINILM, help="a BERT model's name or folder")
    bert.add_argument("--sentence", default="The results of your blood test will be ready on Tuesday.")
    bert.add_argument("--layer", type=int, default=1, metavar="N", help="counted from 0 (default: 1)")
    bert.add_argument("--block", choices=BLOCKS, help="default: all three")

    distilbert = examples.add_parser("distilbert", help="classify a sentence with a whole encrypted DistilBERT")
    distilbert.set_defaults(run=classify_sentences)
    distilbert.add_argument("sentences", nargs="*", default=[REVIEW], help=f"of up to {Sentiment.length} tokens each")
    distilbert.add_argument("--model", dest="checkpoint", default=DISTILBERT, help="a name or a folder")

    ner = examples.add_parser("ner", help="find the names in a text with a whole encrypted BERT-base")
    ner.set_defaults(run=find_names)
    ner.add_argument("texts", nargs="*", default=[LETTER], help=f"of up to {Names.length} tokens each")
    ner.add_argument("--model", dest="checkpoint", default=BERT_NER, help="a name or a folder")

    for whole in (distilbert, ner):
        whole.add_argument("--converted", type=Path, metavar="FILE", help="keeps the converted model for later runs")

    gpt2 = examples.add_parser("gpt2", help="generate text with the blocks' linear layers encrypted")
    gpt2.set_defaults(run=generate_text)
    gpt2.add_argument("--model", dest="checkpoint", default="distilbert/distilgpt2", help="a name or a folder")
    gpt2.add_argument("--prompt", default="The secret to a good night's sleep is")
    gpt2.add_argument("--tokens", type=positive, default=20, metavar="N", help="how many to generate (default: 20)")

    talk = examples.add_parser("chat", help="chat with a model whose linear layers run in another process")
    talk.set_defaults(run=chat)
    talk.add_argument("messages", nargs="*", help="default: those that you type")
    talk.add_argument("--model", dest="checkpoint", default=SMOLLM, help="a name or a folder")
    talk.add_argument("--tokens", type=positive, default=60, metavar="N", help="the most of an answer (default: 60)")
    talk.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    talk.add_argument("--head", action="store_true", help="put the output head on the server too")
    talk.add_argument("--url", help="a server of the server.hemm that an earlier run wrote (default: start one)")

    for example in examples.choices.values():
        example.add_argument("--output", type=Path, default=Path("outputs"), metavar="DIR", help="for MLflow's store")
    return parser
