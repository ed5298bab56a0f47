"""Compares the plan of the DistilBERT example with PyTorch on many sentences, through `model.emulate`."""

from pathlib import Path

import torch
from tqdm import tqdm

from examples.llm_layers.sentiment import DISTILBERT, Sentiment
from experiments.harness.command import new_parser, record
from experiments.harness.tables import markdown

_BATCH_SIZE = 16


@torch.no_grad()
def main() -> None:
    parser = new_parser("sentiment", __doc__)
    parser.add_argument("sentences", type=Path, help="one a line, or a table like SST-2's with them in column one")
    parser.add_argument("--converted", type=Path, metavar="FILE", help="keeps the converted model for later runs")
    arguments = parser.parse_args()
    sentiment, lines = Sentiment(), arguments.sentences.read_text().splitlines()
    texts = [line.partition("\t")[0] for line in lines if line.strip() and not line.startswith("sentence\t")]
    if not (sentences := list(filter(sentiment.fits, texts))):
        parser.error(f"{arguments.sentences} holds no sentence that is short enough")
    model = sentiment.converted(arguments.converted)

    errors, agreeing = [], 0
    for start in tqdm(range(0, len(sentences), _BATCH_SIZE), unit="batch", leave=False):
        tokens = sentiment.tokenized(batch := sentences[start : start + _BATCH_SIZE])
        results = model.emulate(**tokens, out_of_range="nan")["logits"], sentiment.net(**tokens).logits
        for sentence, logits, expected in zip(batch, *results, strict=True):
            if logits.isnan().any():  # This counts as a miss.
                tqdm.write(f"Out of range: {sentence!r}")
            else:
                errors.append(float((logits - expected).abs().max()))
                agreeing += int(logits.argmax() == expected.argmax())

    errors.sort()
    figures = {
        "sentences": len(sentences),
        "same class": agreeing,
        "out of range": len(sentences) - len(errors),
        "median error": errors[len(errors) // 2] if errors else None,
        "largest error": max(errors, default=None),
    }
    print(markdown([{name.capitalize(): "-" if x is None else f"{x:.4g}" for name, x in figures.items()}]))
    record("sentiment", arguments.output, {"emulated": figures}, {"model": DISTILBERT})


if __name__ == "__main__":
    main()
