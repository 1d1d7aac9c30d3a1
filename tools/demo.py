"""Compiles a published sentence encoder to 1.5 times its speed, calibrated on Python's own manual.

python -m secateur.tools.demo FOLDER
"""

from __future__ import annotations

import shlex
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from . import cli

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = 128


def _paragraphs() -> list[str]:
    """Prose, without the code and the tables."""
    blocks = (block.split() for topic in topics.values() for block in topic.split("\n\n"))
    prose = (
        words for words in blocks if len(words) > 25 and np.mean([w.isalpha() for w in words]) > 0.7
    )
    return list(dict.fromkeys(" ".join(words) for words in prose))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(_paragraphs())
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(
        folder / "calib.npz",
        input_ids=[text.ids for text in encoded],
        attention_mask=[text.attention_mask for text in encoded],
        token_type_ids=[text.type_ids for text in encoded],
    )
    arguments = ["compile", model, "--speedup", "1.5", "--data", str(folder / "calib.npz")]
    arguments += ["-o", str(folder / "minilm.onnx"), "--force"]
    click.echo(f"$ secateur {shlex.join(arguments)}\n")
    cli.main(arguments)


if __name__ == "__main__":
    main()
