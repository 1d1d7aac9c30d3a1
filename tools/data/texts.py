"""Turns a file of texts into a model's token inputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ...compiler.errors import InputError, first_line
from ...compiler.graph import Array, Feeds
from ..models import USUAL_TOKENS, optional
from .request import Request
from .tables import read_table


def _tokenizer(request: Request) -> Any:
    own = request.loaded.name if request.loaded.name.startswith("hf:") else None
    if not (name := request.tokenizer or own or request.beside_model("tokenizer.json")):
        raise InputError("text needs the model's tokenizer: pass --tokenizer NAME_OR_FOLDER")
    transformers, name = optional("transformers"), str(name).removeprefix("hf:")
    alone = Path(name) if Path(name).is_file() else Path(name, "tokenizer.json")
    try:
        if alone.is_file() and not alone.with_name("tokenizer_config.json").exists():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=str(alone))
        folder = alone.parent if alone.is_file() else name
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer {name}: {first_line(error)}") from error


def read_texts(path: Path, request: Request, most: int) -> Any:
    """Each text is padded to the serving length. For a language model they run on, in windows."""
    texts, labels = read_table(path, request.text_columns, request.label_column)
    tokenizer, dims = _tokenizer(request), request.inputs[0].dims or ()
    length = dims[-1] if dims and isinstance(dims[-1], int) else USUAL_TOKENS
    has_mask = len(request.inputs) > 1
    if labels is None and (
        not has_mask or tokenizer.pad_token_id in (None, tokenizer.eos_token_id)
    ):
        stream = tokenizer("\n".join(" ".join(text) for text in texts), verbose=False)["input_ids"]
        windows = np.reshape(stream[: len(stream) // length * length], (-1, length))
        if not len(windows):
            raise InputError(f"{path} has {len(stream)} tokens; one sample takes {length}")
        return _batch(request, {"input_ids": windows[request.some(len(windows), most)]}, None)
    chosen = request.some(len(texts), most).tolist()
    tokenizer.pad_token = (
        tokenizer.pad_token or tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    )
    columns = map(list, zip(*(texts[index] for index in chosen), strict=True))
    options = {"padding": "max_length", "truncation": True, "max_length": length}
    tokens = dict(tokenizer(*columns, return_tensors="np", **options))
    return _batch(request, tokens, np.array(request.numbered(labels))[chosen] if labels else None)


def _batch(request: Request, tokens: Feeds, labels: Array | None) -> Any:
    """Under the model's own input names, or by position where it has none."""
    ids = tokens["input_ids"]
    by_word = {
        "decoder": ids,
        "mask": tokens.get("attention_mask", np.ones_like(ids)),
        "type": (types := tokens.get("token_type_ids", np.zeros_like(ids))),
        "segment": types,
        "position": np.broadcast_to(np.arange(ids.shape[1]), ids.shape),
    }
    first, *others = (spec.name for spec in request.inputs)
    if not first:
        inputs = (ids, by_word["mask"], types)[: len(request.inputs)]
        return [inputs if labels is None else (*inputs, labels)]
    feeds = {first: ids} | {n: by_word[w] for w in by_word for n in others if w in n.lower()}
    if not isinstance(request.loaded.model, Path) and types.any():
        feeds["token_type_ids"] = types
    return feeds if labels is None else feeds | {"labels": labels}
