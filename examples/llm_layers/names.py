"""All of BERT-base, which finds the names in an encrypted text."""

import random
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from transformers import AutoModelForTokenClassification

from examples.llm_layers.encoder import Encoder, run_texts
from examples.llm_layers.sentences import NAMED, REVIEWS, SENTENCES

BERT_NER = "dslim/bert-base-NER"
_CALIBRATION_TEXTS = 40
_MOST_SENTENCES = 10


class Names(Encoder):
    name, length = "ner", 128

    def __init__(self, checkpoint: str = BERT_NER) -> None:
        net = AutoModelForTokenClassification.from_pretrained(checkpoint)
        super().__init__(checkpoint, net, _calibration_texts())

    def counted(self, text: str, logits: Tensor) -> Tensor:
        return logits[self.tokenized([text])["attention_mask"].bool()]

    def verdict(self, text: str, logits: Tensor) -> str:
        """Lists the names. A word has the tag of its first token, and "I-" continues the name before it."""
        tokens, tags = self.tokenized([text]), logits[0].argmax(1).tolist()
        names: list[tuple[str, int, int]] = []
        previous = "O"
        for word in sorted(set(tokens.word_ids()) - {None}):
            tag = self.net.config.id2label[tags[tokens.word_to_tokens(word).start]]
            (start, end), kind = tokens.word_to_chars(word), tag.rpartition("-")[2]
            if kind != "O":
                names.append((kind, names.pop()[1] if tag == f"I-{previous}" else start, end))
            previous = kind
        return ", ".join(f"{text[start:end]} ({kind})" for kind, start, end in names) or "no names"


def find_names(checkpoint: str, texts: Sequence[str], converted: Path | None, output: Path) -> None:
    run_texts(Names(checkpoint), texts, converted, output)


def _calibration_texts() -> list[str]:
    """Returns texts of every length, since the padding is computed too. Half of their sentences have names."""
    chance, sentences = random.Random(0), 2 * NAMED + SENTENCES + REVIEWS[::4]
    return [" ".join(chance.sample(sentences, 1 + number % _MOST_SENTENCES)) for number in range(_CALIBRATION_TEXTS)]
