"""Turns the MODEL of a command line into something that the library takes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ..compiler.errors import InputError, SecateurError, first_line

# The length at which a text model is timed when neither data nor a shape gives one.
USUAL_TOKENS = 128


@dataclass
class Loaded:
    """`example` is None where the model does not say what it takes."""

    model: Any
    example: Any = None
    is_guess: bool = False
    name: str = ""

    def example_for(self, data: Any, shapes: Mapping[str, Sequence[int]]) -> Any:
        """Data knows better than a guess. Guessed tokens and masks keep one shape."""
        if not self.is_guess:
            return self.example
        if data is not None:
            return None
        if not isinstance(self.example, dict):
            return self.example
        main, first = next(iter(self.example.items()))
        shape = tuple(shapes.get("") or shapes.get(main) or first.shape)
        if len(shape) != first.ndim:
            return self.example
        from ..compiler.samples import as_array, resized

        extra = {name: first * 0 for name in shapes if name}
        return {
            name: resized(as_array(tensor), shape) if tensor.shape == first.shape else tensor
            for name, tensor in (self.example | extra | self.example).items()
        }


def load_named(name: str) -> Loaded:
    """An ONNX path, `timm:NAME`, `hf:NAME_OR_FOLDER` or `package.module:factory`."""
    prefix, colon, rest = name.partition(":")
    if Path(name).exists() or not colon or name.lower().endswith(".onnx"):
        if Path(name).suffix.lower() in (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors"):
            raise InputError(
                f"{name} is a checkpoint, which is never unpickled; "
                "name a function that builds and loads the model, as package.module:factory"
            )
        if Path(name).suffix.lower() != ".onnx" and not Path(name).exists():
            raise InputError(
                f"there is no file {name}; other models go as timm:NAME, hf:NAME or module:factory"
            )
        return Loaded(Path(name))
    try:
        hubs = {"timm": _from_timm, "hf": _from_hub}
        return replace(hubs[prefix](rest) if prefix in hubs else _from_factory(name), name=name)
    except SecateurError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {name}: {first_line(error)}") from error


def optional(package: str, distribution: str = "") -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(f"this needs {package}: pip install {distribution or package}") from error


def _noise(*shape: int) -> Any:
    import torch

    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _from_timm(name: str) -> Loaded:
    model = optional("timm").create_model(name, pretrained=True).eval()
    return Loaded(model, _noise(1, *model.pretrained_cfg["input_size"]), is_guess=True)


def _from_hub(name: str) -> Loaded:
    import torch

    transformers = optional("transformers")
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    model = architecture.from_pretrained(
        name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
    ).eval()
    example = {}
    if model.main_input_name == "input_ids":
        length = min(USUAL_TOKENS, getattr(config, "max_position_embeddings", USUAL_TOKENS))
        tokens = torch.arange(length)[None] % config.vocab_size
        example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    elif model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        example = {"pixel_values": _noise(1, getattr(config, "num_channels", 3), *sides)}
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        example = {
            model.main_input_name: _noise(1, config.num_mel_bins, 2 * config.max_source_positions)
        }
    if (
        example
        and getattr(config, "decoder_start_token_id", None) is not None
        and config.is_encoder_decoder
    ):
        example["decoder_input_ids"] = torch.arange(16)[None]
    return Loaded(model, example or None, is_guess=True)


def load_function(name: str) -> Callable[[], Any]:
    """`package.module:function`; the current folder is searched too."""
    module, _, function = name.partition(":")
    sys.path.append(str(Path.cwd()))
    try:
        found: Callable[[], Any] = getattr(import_module(module.removesuffix(".py")), function)
    except Exception as error:
        raise InputError(f"cannot load {name}: {first_line(error)}") from error
    return found


def _from_factory(name: str) -> Loaded:
    """The factory returns a model, or a model and its example inputs. A model itself does too."""
    made: Any = load_function(name)
    made = made if hasattr(made, "forward") else made()
    return Loaded(*made) if isinstance(made, tuple) else Loaded(made)
