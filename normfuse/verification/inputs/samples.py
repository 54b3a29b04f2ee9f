"""The user's own inputs: .npz and .npy files, ONNX's test data sets, folders of those, and any iterable."""

import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.support.atomic import all_or_nothing
from normfuse.verification.arrays import BFLOAT16


@dataclass(frozen=True)
class Sample:
    """One example input, and the name that messages call it by."""

    origin: str
    inputs: Any


def files_in(path: str | PathLike[str]) -> list[Path]:
    """The sample files in a folder, sorted by name, or `path` itself if it is one sample.

    An ONNX test data set is a folder that counts as one sample.
    """
    if not Path(path).is_dir() or _tensor_files(Path(path)):
        return [Path(path)]
    entries = sorted(Path(path).glob("[!.]*"))
    if not (found := [each for each in entries if each.suffix in (".npz", ".npy") or _tensor_files(each)]):
        raise NormfuseError(
            f"The folder {path} holds no .npz or .npy file and no test_data_set_*, so save samples in it."
        )
    return found


def _tensor_files(folder: Path) -> list[Path]:
    """The input_0.pb, input_1.pb and so on of an ONNX test data set."""
    numbered = (re.fullmatch(r"input_(\d+)\.pb", each.name) for each in folder.glob("input_*.pb"))
    return [folder / match[0] for match in sorted(filter(None, numbered), key=lambda match: int(match[1]))]


def _load_data_set(files: list[Path]) -> Any:
    """Load an ONNX test data set: as a dict if it has several named tensors, and otherwise as a tuple.

    Older sets have no names, or one that the model does not use.
    """
    import onnx

    names, arrays = [], []
    for file in files:
        try:
            tensor = onnx.load_tensor(file)
            arrays.append(onnx.numpy_helper.to_array(tensor, str(file.parent)))
        except Exception as error:  # Protobuf, NumPy and ONNX each raise their own types.
            raise NormfuseError(f"{file} holds no ONNX tensor, so write it with onnx.save_tensor.") from error
        names.append(tensor.name)
    return dict(zip(names, arrays, strict=True)) if len(set(names)) > 1 and all(names) else tuple(arrays)


def load_inputs(path: str | PathLike[str]) -> Any:
    """Load one sample as a dict of arrays, or as a tuple if they were saved without names."""
    path, *others = files_in(path)
    if others:
        raise NormfuseError(f"The folder {path.parent} holds several samples, so name one file here.")
    if files := _tensor_files(path):
        return _load_data_set(files)
    try:
        with path.open("rb") as file:
            content = np.load(file)
            named = {"arr_0": content} if isinstance(content, np.ndarray) else content
            arrays = {name: np.asarray(named[name]) for name in named}
    except OSError as error:
        raise NormfuseError(f"Cannot read {path}: {error.strerror or error}, so check the path.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise NormfuseError(
            f"{path} is not an .npz or .npy file of plain arrays, "
            "so write it with numpy.savez(path, name=array), or end the name of a text file in .txt."
        ) from error
    # NumPy stores bfloat16 as two nameless bytes.
    arrays = {name: array.view(BFLOAT16) if array.dtype == "V2" else array for name, array in arrays.items()}
    is_positional = arrays and list(arrays) == [f"arr_{position}" for position in range(len(arrays))]
    return tuple(arrays.values()) if is_positional else arrays


def each_example(example_inputs: Any, samples: Iterable[Any] | None) -> Iterator[tuple[str, Any]]:
    """Yield a label and the inputs for the example, and then for each sample. Files are read lazily."""
    if example_inputs is not None:
        yield from _expanded("example", example_inputs)
    for number, sample in enumerate(each_sample(samples), 1):
        yield from _expanded(f"sample {number}", sample)


def example_and_others(example_inputs: Any, samples: Iterable[Any] | None) -> tuple[Any, list[Any] | None]:
    """Split the given inputs into the first and a list of the others, which can be read repeatedly.

    A check runs again after a rewrite has failed. Files stay paths, and are not loaded here.
    """
    if callable(example_inputs) and samples is not None:
        raise NormfuseError("A function cannot be combined with `samples`, so let it run the model on them.")
    given = [*([] if example_inputs is None else [example_inputs]), *each_sample(samples)]
    found = [x for each in given for x in (files_in(each) if _is_folder(each) else [each])]
    found = [each.inputs if isinstance(each, Sample) else each for each in found]
    return (found[0] if found else None), found[1:] or None


def _is_folder(sample: Any) -> bool:
    return isinstance(sample, str | PathLike) and Path(sample).is_dir()


def each_sample(samples: Iterable[Any] | None) -> Iterator[Any]:
    if samples is None:
        return
    if isinstance(samples, Mapping) or not isinstance(samples, Iterable | PathLike):
        raise NormfuseError("`samples` is one input or none, so give a list or another iterable of inputs.")
    is_empty = True
    for sample in [samples] if isinstance(samples, str | PathLike) else samples:
        is_empty = False
        yield sample
    if is_empty:
        raise NormfuseError("`samples` is empty, so give at least one input, or leave it out.")


def _expanded(label: str, example: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(example, Sample):
        yield example.origin, example.inputs
    elif not isinstance(example, str | PathLike):
        yield label, example
    elif label == "example" and not Path(example).is_dir():
        yield label, load_inputs(example)
    else:
        yield from ((f"sample {file.name}", load_inputs(file)) for file in files_in(example))


def save_inputs(inputs: Mapping[str, Any] | None, path: str | PathLike[str]) -> None:
    if inputs is None:
        raise NormfuseError("No input made the outputs differ, so there is none to save.")
    # `np.savez` would take an input named "file" or "allow_pickle" for its own argument.
    with all_or_nothing(Path(path)) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, value in inputs.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
