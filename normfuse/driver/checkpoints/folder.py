"""A checkpoint's folder, which the model's own library loads and writes."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normfuse.errors import NormfuseError
from normfuse.frontends.torch.copying import first_line
from normfuse.report.progress import stage
from normfuse.support.trust import is_trusted

CONFIG = "config.json"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".gguf")
_OTHER_WEIGHTS = (".onnx_data", ".tflite", ".mlmodel")
_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    def __init__(self, source: str | PathLike[str]) -> None:
        """Open a local folder, or download a Hugging Face Hub name, which may end in a subfolder."""
        self.name, self._is_trusted = str(source), is_trusted()
        self.folder = Path(source).resolve() if Path(source).is_dir() else _download(Path(source).as_posix())
        self.config = self._read_config()
        self.dropped: list[str] = []
        """The names of the stored tensors that the model's class did not take in the last `load`."""

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """Load the model in evaluation mode. `dtype` defaults to the type of most of its stored weights."""
        dtype = dtype or self.stored_type()
        kind, options = self._class(), {"output_loading_info": True, "local_files_only": True}
        if "_class_name" in self.config:
            given: dict[str, Any] = {"torch_dtype": dtype, "low_cpu_mem_usage": bool(find_spec("accelerate"))}
        else:
            given = {"dtype": dtype or "auto", "trust_remote_code": self._is_trusted}
        try:
            with stage(f"Loading {self.name}"):
                model, found = kind.from_pretrained(str(self.folder), **options, **given)
        except Exception as error:  # Each library has errors of its own.
            raise NormfuseError(
                f"Cannot load {self.name} ({first_line(error)}), so check the folder."
            ) from error
        if missing := sorted(found["missing_keys"]):
            raise NormfuseError(
                f"{self.name} lacks {missing[0]}, which would be random, so check the folder."
            )
        self.dropped = sorted(found["unexpected_keys"])
        return model.eval().requires_grad_(False)

    def stored_type(self) -> torch.dtype | None:
        """The dtype of most stored weights, which may differ from the config's.

        None without safetensors files.
        """
        files = sorted(self.folder.glob("*.safetensors"))
        # A variant, such as model.fp16.safetensors, is loaded only on request.
        sizes = Counter[str]()
        for file in (each for each in files if len(each.suffixes) == 1):
            try:
                with _library("safetensors").safe_open(file, "pt") as tensors:
                    for part in map(tensors.get_slice, tensors.keys()):
                        sizes[part.get_dtype()] += torch.Size(part.get_shape()).numel()
            except _library("safetensors").SafetensorError as error:
                raise NormfuseError(f"{file} is damaged ({first_line(error)}), so fetch it again.") from error
        return next((_TYPES[name] for name, _ in sizes.most_common() if name in _TYPES), None)

    def write(self, model: Any, fields: Mapping[str, Any], dtype: str | None, folder: Path) -> None:
        """Write the model's weights, this config with `fields` changed, and this folder's other files.

        The config is edited as JSON, since older versions and other servers may misread the library's.
        """
        if getattr(model, "generation_config", None):  # The library refuses to write many that it reads.
            model.generation_config = type(model.generation_config)()
        try:
            model.save_pretrained(folder)
        except _library("safetensors").SafetensorError as error:  # That is how it reports a full disk.
            raise OSError(first_line(error)) from error
        for file in (each for each in folder.iterdir() if ".safetensors" not in each.name):
            file.unlink()
        config = _with_type(self.config, dtype) if dtype else json.loads(json.dumps(self.config))
        if dtype and "_class_name" not in config:
            config.setdefault("torch_dtype" if "torch_dtype" in config else "dtype", dtype)
        for path, value in fields.items():
            *outer, name = path.split(".")
            section = config
            for step in outer:
                section[step] = section.get(step) or {}
                section = section[step]
            section[name] = value
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        for file in folder.iterdir():
            shutil.copymode(folder / CONFIG, file)
        for file in self._companions():
            (copy := folder / file.relative_to(self.folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    def _companions(self) -> Iterator[Path]:
        """The files to copy along: all except the config and weights of any format.

        A subfolder that holds weights is copied only if modules.json lists it.
        """
        listing = self.folder / "modules.json"
        parts = listing.read_text(encoding="utf-8") if listing.is_file() else ""
        for entry in sorted(self.folder.glob("[!.]*")):
            if entry.is_dir():
                files = [each for each in entry.rglob("[!.]*") if each.is_file()]
                is_kept = json.dumps(entry.name) in parts or not any(map(_holds_weights, files))
                yield from files if is_kept else ()
            elif entry.is_file() and entry.name != CONFIG and not _holds_weights(entry):
                yield entry

    def _read_config(self) -> dict[str, Any]:
        if not (self.folder / CONFIG).is_file():
            parts = sorted(each.parent.name for each in self.folder.glob(f"*/{CONFIG}"))
            advice = f"give one of its parts: {', '.join(parts)}" if parts else "give a model's folder"
            raise NormfuseError(f"{self.name} holds no {CONFIG}, so {advice}.")
        try:
            config = dict(json.loads((self.folder / CONFIG).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise NormfuseError(f"Cannot read {CONFIG} of {self.name} ({error}), so mend it.") from error
        fields = list(_fields(config))
        if any(name == "quantization_config" and value for name, value in fields):
            raise NormfuseError(
                f"{self.name} is quantized, so start from the checkpoint that it was made from."
            )
        # Transformers would fetch a kernel of that name, and import it.
        if not self._is_trusted and any(
            "implementation" in name and "/" in str(value) for name, value in fields
        ):
            raise self._needs_trust()
        return config

    def _class(self) -> Any:
        """The model class that the config names.

        It must belong to the library, unless the code is trusted.
        """
        if "_class_name" in self.config:
            library, name = _library("diffusers"), self.config["_class_name"]
            base = library.ModelMixin
        else:
            library, (name, *_) = _library("transformers"), self.config.get("architectures") or ["AutoModel"]
            base = library.PreTrainedModel
        kind = getattr(library, str(name), None)
        if isinstance(kind, type) and issubclass(kind, base):
            return kind
        if own_code := self.config.get("auto_map"):
            if not self._is_trusted:
                raise self._needs_trust()
            loaders = [key for key in own_code if key.startswith("AutoModel") and hasattr(library, key)]
            return getattr(
                library, max(loaders, key=lambda key: str(name) in own_code[key], default="AutoModel")
            )
        if name == "AutoModel":
            return library.AutoModel
        raise NormfuseError(f"{library.__name__} has no model {name}, so update it.")

    def _needs_trust(self) -> NormfuseError:
        return NormfuseError(
            f"Loading {self.name} would run code that it names, so pass --trust if you trust it."
        )


def in_type(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast all float parameters in place. A library may load some in float32, which other servers do not."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    return model


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise NormfuseError(f"Reading this checkpoint needs {error.name}, so install it.") from error


def _download(name: str) -> Path:
    """Download a checkpoint from the Hub, with its weights in only one format, and return its folder."""
    hub, (owner, model, *inner) = _library("huggingface_hub"), name.split("/")
    wanted = "/".join([*inner, "*"])
    others = [f"*{suffix}" for suffix in (*_WEIGHTS, *_OTHER_WEIGHTS)]

    def fetch(ignored: list[str]) -> Path:
        return Path(
            hub.snapshot_download(f"{owner}/{model}", allow_patterns=wanted, ignore_patterns=ignored), *inner
        )

    try:
        with stage(f"Fetching {name}"):
            folder = fetch(others)
            if (folder / CONFIG).is_file():
                fetch([*others[1:], "*.*.safetensors"])
                if not any(folder.glob("*.safetensors")):
                    fetch([each for each in others if each != "*.bin"])
    except Exception as error:
        raise NormfuseError(
            f"There is no folder {name}, and it cannot be fetched from the Hugging Face Hub "
            f"({first_line(error)}), so check the name."
        ) from error
    return folder


def _holds_weights(file: Path) -> bool:
    return any(suffix in (*_WEIGHTS, *_OTHER_WEIGHTS) for suffix in file.suffixes)


def _fields(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        yield name, value
        yield from _fields(value) if isinstance(value, dict) else ()


def _with_type(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {
        name: _with_type(value, dtype)
        if isinstance(value, dict)
        else (dtype if name in ("dtype", "torch_dtype") else value)
        for name, value in config.items()
    }
