"""Inputs from a text file with one text a line, through the model's tokenizer."""

import json
import re
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.verification.inputs.signature import Inputs, InputSpec, Signature, size_of, symbols

TokenizerName = str | PathLike[str] | None
"""A tokenizer.json, a folder that holds a tokenizer, or a model's name on the Hugging Face Hub."""

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_ROLES = {
    "mask": "mask",
    "zeros": "token_type|segment",
    "positions": "position",
    "cache": "past|cache",
    "length": r"len(gths?|s)?(\b|_)",
    "answer": "decoder_input_ids",
    "ids": "ids|token",
}


def is_text_file(source: Any) -> bool:
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".txt"


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The texts with their line numbers, without blank lines and the spaces around a text."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise NormfuseError(f"Cannot read {path}: {error.strerror or error}, so check the path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NormfuseError(f"Line {line} of {path} is not UTF-8, so save the file as UTF-8.") from error
    # `splitlines` would also break a text at a form feed or a Unicode line separator.
    lines = (line.strip(" \t\ufeff\x1a\0") for line in re.split("\r*\n|\r", text))
    if not (texts := [(number, line) for number, line in enumerate(lines, 1) if line.strip()]):
        raise NormfuseError(f"{path} holds no text, so write one on each line.")
    return texts


class TextEncoder:
    """Turns a text into all the inputs of one model."""

    def __init__(self, signature: Signature, tokenizer: TokenizerName, models: Sequence[Any]) -> None:
        """Load the tokenizer if the model takes ids.

        It defaults to the first found beside one of `models`.
        """
        self._signature = signature
        self._roles = {spec.name: _role(spec, is_alone=len(signature) == 1) for spec in signature}
        if not {"ids", "string"} & set(self._roles.values()):
            raise NormfuseError("The model takes no token ids, so save its inputs as arrays in .npz files.")
        self._tokenizer = None
        if "ids" in self._roles.values():
            self._tokenizer = _load_tokenizer(str(tokenizer or _tokenizer_beside(models)))
            self._padding = (self._tokenizer.padding or {}).get("pad_id", 0)
            self._tokenizer.no_padding()

    def samples(self, path: Path) -> Iterator[tuple[str, Inputs]]:
        """Yield a label and the model's inputs for each line of a text file."""
        for number, text in read_lines(path):
            origin = f"line {number} of {path.name}"
            ids = [] if self._tokenizer is None else self._tokenizer.encode(text).ids
            yield origin, {spec.name: self._array(spec, text, ids, origin) for spec in self._signature}

    def _array(self, spec: InputSpec, text: str, ids: list[int], origin: str) -> np.ndarray:
        role, shape = self._roles[spec.name], self._shape(spec, len(ids))
        if role == "string":
            return np.full([size or 1 for size in shape], text, object)
        if role in ("zeros", "cache", "length"):
            return np.full(shape, len(ids) if role == "length" else 0, spec.dtype)
        if (room := shape[-1] - len(ids)) < 0:
            raise NormfuseError(
                f"The {origin} has {len(ids):,} tokens, and {spec.name!r} takes {shape[-1]:,}, so shorten it."
            )
        if role == "ids" and max(ids, default=0) >= (spec.table_size or np.inf):
            raise NormfuseError(
                f"The {origin} has the token {max(ids):,}, and the model knows {spec.table_size:,}, "
                "so name its own tokenizer with --tokenizer."
            )
        row = {
            "ids": [*ids, *[self._padding] * room],
            "answer": [self._padding, *ids[:-1], *[self._padding] * room],
            "mask": [1] * len(ids) + [0] * room,
            "positions": list(range(shape[-1])),
        }[role]
        return np.broadcast_to(row, shape).astype(spec.dtype)

    def _shape(self, spec: InputSpec, length: int) -> list[int]:
        """The input's shape for a batch of one text of `length` tokens, with an empty cache."""
        batches, others = symbols(self._signature)
        if spec.shape is None:
            return [1, length]
        if len(spec.shape) == 1 and self._roles[spec.name] not in ("length", "string", "cache"):
            return [spec.shape[0] if isinstance(spec.shape[0], int) else length]
        tokens = 0 if self._roles[spec.name] == "cache" else length
        sizes = dict.fromkeys(batches, 1)
        return [tokens if dim in others else size_of(dim, sizes) for dim in spec.shape]


def _role(spec: InputSpec, *, is_alone: bool) -> str:
    """Tell from an input's type and name which part of an encoded text it takes, such as "ids" or "mask"."""
    kind = "" if spec.dtype is None else spec.dtype.kind
    if kind in ("O", "U"):
        return "string"
    role = next((role for role, words in _ROLES.items() if re.search(words, spec.name.lower())), None)
    if kind in ("i", "u") and (is_alone or (role is None and spec.table_size)):
        return "ids"
    if role is None or (role not in ("mask", "cache") and kind not in ("i", "u")):
        raise NormfuseError(f"A text gives no {spec.name!r}, so save the inputs as arrays in .npz files.")
    return role


def _tokenizer_beside(models: Sequence[Any]) -> str | Path:
    """Find a tokenizer in a model file's folder or the one above, or by a module's `name_or_path`.

    On the Hugging Face Hub, ONNX files lie one folder below their tokenizer.
    """
    for model in models:
        if isinstance(model, str | PathLike):
            for folder in Path(model).absolute().parents[:2]:
                if any((folder / name).is_file() for name in _TOKENIZER_FILES):
                    return folder
        elif name := getattr(model, "name_or_path", None):
            # For a folder that holds none, transformers makes up a tokenizer that knows no word.
            files = (file for glob in ("tokenizer*", "vocab*", "*.model") for file in Path(name).glob(glob))
            if not Path(name).is_dir() or any(files):
                return name
    raise NormfuseError("No tokenizer.json lies beside the model, so name a tokenizer with --tokenizer.")


def _load_tokenizer(name: str) -> Any:
    """Load a `tokenizers.Tokenizer`.

    Transformers takes seconds to import, so it is used only without a tokenizer.json.
    """
    file = Path(name) if Path(name).is_file() else Path(name, "tokenizer.json")
    if not Path(name).exists() and (name.endswith(".json") or name.startswith(("/", "."))):
        raise NormfuseError(f"The tokenizer {name} does not exist, so check the path.")
    try:
        if file.is_file():
            from tokenizers import Tokenizer

            return Tokenizer.from_file(str(file))
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
    except ModuleNotFoundError as error:
        raise NormfuseError(f"Reading the tokenizer {name} needs {error.name}, so install it.") from error
    except Exception as error:  # The tokenizers library raises a plain Exception.
        cause = " ".join(str(error).split())[:160].rstrip(". ")
        raise NormfuseError(
            f"Cannot load the tokenizer {name} ({cause}), so give its tokenizer.json with --tokenizer."
        ) from error
