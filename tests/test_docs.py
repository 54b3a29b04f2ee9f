"""The manual's commands and snippets run as they are written, and all that it names exists."""

import re
import shlex
import shutil
import subprocess
import tomllib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from torch import nn

import normfuse
from benchmarks import planted
from benchmarks.zoo import FirstOutput
from normfuse import cli
from normfuse.kernels.cuda import bundle
from normfuse.passes.ir.text import parse
from tests.passes.checking import assert_rewrites
from tests.passes.frontends import randomized, through_torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
TEXTS = ["Norms cannot see scale.", "A fold costs nothing.", "Rotate the stream.", "Check it all."]


def on_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that a reader is taken to have. The models are small, and their streams overflow float16."""
    folder = tmp_path_factory.mktemp("reader")
    torch.manual_seed(0)
    llama = planted.llama(use_cache=False)
    shutil.copy(planted.save(llama, folder / "FOLDER") / "tokenizer.json", folder)
    normfuse.optimize(folder / "FOLDER", samples=[planted.draw(llama)], dtype="float16").save(folder / "OUT")
    planted.save(planted.t5(), folder / "google/flan-t5-base")
    planted.save(vae := planted.vae(), folder / "sdxl/vae")
    for name in ("prompts.txt", "others.txt"):
        (folder / name).write_text("\n".join(TEXTS))
    for name, model in (("samples", llama), ("images", vae)):
        (folder / name).mkdir()
        for number in range(4):
            np.savez(folder / name / f"{number}.npz", **planted.draw(model))

    np.savez(folder / "inputs.npz", **planted.draw(llama))

    def export(model, name):
        free = ({0: "batch", 1: "length"},)
        module, example = FirstOutput(model, "input_ids").eval(), tuple(planted.draw(model).values())
        options = {"input_names": ["input_ids"], "dynamic_shapes": (free,), "verbose": False}
        torch.onnx.export(module, example, folder / name, external_data=False, **options)

    export(llama, "model.onnx")
    for name in ("original.onnx", "float32.onnx"):
        shutil.copy(folder / "model.onnx", folder / name)
    samples = {"samples": [folder / "samples"], "verify": False}
    for name, options in {
        "rewritten.onnx": {},
        "other_tool.onnx": {},
        "float16.onnx": {"dtype": "float16"},
        "int8.onnx": {"dtype": "int8", "max_error": 0.02},
    }.items():
        normfuse.optimize(folder / "model.onnx", **samples, **options).save(folder / name)
    torch.export.save(torch.export.export(nn.RMSNorm(64), (torch.randn(4, 64),)), folder / "model.pt2")
    return folder


def variables():
    """The Python objects that a reader is taken to have."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8)
    model, (x, other) = randomized(nn.Sequential(*layers)), torch.randn(2, 2, 3, 16, 16)
    llm = planted.llama()
    return {
        **{"normfuse": normfuse, "nn": nn, "randomized": randomized, "assert_rewrites": assert_rewrites},
        **{"model": model, "x": x, "images": x, "batch": x, "other_images": other, "single_image": x[:1]},
        **{"a": model, "b": normfuse.optimize(model, x, verify=False).plain(), "example_inputs": x},
        **{"more_inputs": [other], "batches": [x, other]},
        **{"llm": llm, "prompt": planted.draw(llm) | {"max_new_tokens": 2}},
    }


def check_command(line):
    """Run a command of normfuse. Others install, test or time, so only their names are checked."""
    match words := shlex.split(line.removeprefix(".venv/bin/").removeprefix("python -m "), comments=True):
        case ["normfuse", command, *arguments] if "--benchmark" in arguments:
            options = typer.main.get_command(cli.app).commands[command].params
            assert flags(line) <= {flag for option in options for flag in option.opts}
        case ["normfuse", *arguments]:
            with pytest.raises(SystemExit) as ending:
                cli.main(arguments)
            assert not ending.value.code, line
        case ["make", target]:
            assert re.search(f"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["pip", *_]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\.\[(\w+)\]", line)) <= extras.keys()
        case [module, *_] if module.startswith(("benchmarks.", "tests.")):
            check_module_call(line)
        case _:
            assert all((ROOT / word).exists() for word in words if word.startswith("tests/")), line


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


def check_module_call(line):
    for module, arguments in re.findall(r"-m ((?:benchmarks|tests)[\w.]+)((?:(?! -m ).)*)", line):
        spec = find_spec(module)
        source = Path((find_spec(f"{module}.__main__") if spec.submodule_search_locations else spec).origin)
        assert flags(arguments) <= flags(source.read_text("utf-8")), line


@on_each([page for page in PAGES if BLOCK.search(page.read_text("utf-8"))])
@pytest.mark.filterwarnings("ignore:Specified provider 'CUDAExecutionProvider'")
def test_its_commands_and_snippets_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))
    monkeypatch.setattr(bundle, "_loaded", {})
    scope = None
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        assert language in ("sh", "python", "text"), text
        if language == "sh":
            for line in filter(None, text.splitlines()):
                check_command(line)
        elif language == "python" and text.startswith("x: "):
            parse(text)
        elif language == "python":
            scope = scope or variables()
            exec(text, scope)
            for test in re.findall(r"^def (test_\w+)\(optimize\)", text, re.MULTILINE):
                scope[test](through_torch)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@on_each(PAGES)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@cache
def repository():
    """The paths of all files, and every word of the code."""
    paths = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).split()
    code = (ROOT / path for path in paths if path.endswith((".py", ".c", ".h", ".toml")))
    return paths, set(re.findall(r"\w+", "\n".join(path.read_text("utf-8") for path in code)))


@on_each([page for page in PAGES if page.name != "CHANGELOG.md"])
def test_the_files_and_symbols_that_it_names_exist(page):
    paths, words = repository()
    for name in re.findall(r"`([^`\n]+)`", prose(page)):
        check_module_call(name)
        if re.fullmatch(r"[\w/]+\.py|(\w+/)+", name):
            assert any(f"/{name}" in f"/{path}" for path in paths) or name == "old/", name
        elif re.fullmatch(r"(?!__|nn\.)[A-Za-z_][\w.]*(\(\))?", name):
            assert set(re.findall(r"\w+", name)) <= words, name


def test_the_options_in_the_manual_are_those_of_the_commands():
    group = typer.main.get_command(cli.app)
    options = (option for command in (group, *group.commands.values()) for option in command.params)
    known = {flag for each in options for flag in (*each.opts, *each.secondary_opts) if flag[:2] == "--"}
    assert flags((ROOT / "docs/cli.md").read_text("utf-8")) - {"--help"} == known
