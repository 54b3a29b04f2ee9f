"""Text files and ONNX test data sets as inputs, generated token ids, and the advice about inputs."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

import normfuse
from normfuse import cli
from normfuse.errors import NormfuseError, for_the_caller, on_command_line
from normfuse.verification import verify
from normfuse.verification.inputs.cases import guesses
from normfuse.verification.inputs.signature import InputSpec
from normfuse.verification.inputs.texts import TextEncoder, read_lines
from tests.verification.onnx_text import model, normal, respelled
from tests.verification.test_onnx import rows

WORDS = ["[PAD]", "[UNK]", "[CLS]", "the", "café", "is", "open", "shut"]
TEXTS = ["the café is open", "shut"]
INT = np.dtype(np.int64)


def embedder(last_row=1.0, length="L"):
    table = normal(8, 16) * np.float32([1] * 7 + [last_row])[:, None]
    text = f"""g (int64[N,{length}] input_ids, int64[N,{length}] attention_mask) => (float[N,L,16] y) {{
        e = Gather(table, input_ids) m = Cast<to=1>(attention_mask) u = Unsqueeze(m, last) y = Mul(e, u) }}"""
    return model(text, table=table, last=[-1])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A tokenizer, a model one folder below it, and prompts.txt."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    tokenizer.enable_padding(length=32)
    (tmp_path / "hub/onnx").mkdir(parents=True)
    tokenizer.save(str(tmp_path / "hub/tokenizer.json"))
    onnx.save(embedder(), tmp_path / "hub/onnx/a.onnx")
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(line, capsys):
    with pytest.raises(SystemExit) as ending:
        cli.main(line.split())
    return ending.value.code, " ".join("".join(capsys.readouterr()).split())


def test_each_line_goes_through_the_tokenizer_beside_the_model(folder, capsys):
    onnx.save(embedder(last_row=2), "b.onnx")
    status, text = command("verify hub/onnx/a.onnx b.onnx --inputs prompts.txt --only-inputs", capsys)
    assert status == 1 and "line 2 of prompts.txt" in text
    verdict = verify("hub/onnx/a.onnx", "b.onnx", "prompts.txt", only_inputs=True)
    assert verdict.cases == ("line 1 of prompts.txt 1x5", "line 2 of prompts.txt 1x2")
    assert verdict.failing_input["input_ids"].tolist() == [[2, 7]]


@pytest.mark.parametrize(
    "line",
    [
        "optimize b.onnx -o o.onnx --dtype float16 --max-error y=2% --only-inputs",
        "inspect b.onnx --ready-for float16",
        "verify b.onnx b.onnx",
        "bench b.onnx b.onnx --seconds 0",
    ],
)
def test_every_command_takes_texts_and_a_named_tokenizer(folder, capsys, line):
    onnx.save(embedder(), "b.onnx")
    status, text = command(f"{line} --inputs prompts.txt", capsys)
    assert status == 2 and "--tokenizer" in text
    for name in ("hub", "hub/tokenizer.json"):
        assert command(f"{line} --inputs prompts.txt --tokenizer {name}", capsys)[0] == 0


def test_a_module_and_its_export_take_texts(folder):
    module = nn.Sequential(nn.Embedding(8, 16), nn.LayerNorm(16)).eval()
    result = normfuse.optimize(module, "prompts.txt", tokenizer="hub", target="portable")
    assert result.report.verdict and result.report.verdict.cases[-1].endswith("1x2")
    program = torch.export.export(module, (torch.zeros(2, 6, dtype=torch.long),))
    verdict = verify(program, module, samples=["prompts.txt"], tokenizer="hub", only_inputs=True)
    assert verdict and verdict.cases[-1].endswith("2x6")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_text_files_as_people_save_them(tmp_path, encoding, end):
    (path := tmp_path / "P.TXT").write_bytes((end.join(TEXTS) + end).encode(encoding))
    assert [text for _, text in read_lines(path)] == TEXTS


@pytest.mark.parametrize(
    ("content", "words"),
    [("ok\ncafé".encode("cp1252"), "Line 2 .* not UTF-8"), (b"\n \n", "no text"), (b"the " * 9, "10 tokens")],
)
def test_a_text_file_that_cannot_serve(folder, content, words):
    Path("prompts.txt").write_bytes(content)
    with pytest.raises(NormfuseError, match=words):
        verify(embedder(length=6), embedder(length=6), "prompts.txt", tokenizer="hub")


def test_a_text_fills_every_input_of_a_decoder(folder):
    signature = (
        InputSpec("input_ids", INT, ("batch", "new")),
        InputSpec("attention_mask", INT, ("batch", "old + new")),
        InputSpec("position_ids", INT, ("batch", "new")),
        InputSpec("token_type_ids", np.dtype(np.int32), ("batch", 4)),
        InputSpec("past_key_values.0.key", np.dtype(np.float32), ("batch", 2, "old", 8)),
        InputSpec("use_cache_branch", np.dtype(bool), (1,)),
    )
    *_, (_, inputs) = TextEncoder(signature, "hub", []).samples(Path("prompts.txt"))
    assert inputs.pop("past_key_values.0.key").shape == (1, 2, 0, 8)
    assert [each.tolist() for each in inputs.values()] == [[[2, 7]], [[1, 1]], [[0, 1]], [[0] * 4], [False]]
    with pytest.raises(NormfuseError, match="gives no 'pixel_values'"):
        TextEncoder((*signature, InputSpec("pixel_values", np.dtype("f"), (1, 3))), "hub", [])
    with pytest.raises(NormfuseError, match="its own tokenizer"):
        list(TextEncoder((InputSpec("x", INT, (1, "n"), 5),), "hub", []).samples(Path("prompts.txt")))


@pytest.mark.parametrize("names", [("", ""), ("x", "k"), ("k", "x")])
def test_onnx_test_data_sets(tmp_path, names):
    text = "g (float[N,4] x, float[1] k) => (float[N,4] y) {{ a = {}(x) y = Mul(a, k) }}"
    a, b = model(text.format("Abs")), model(text.format("Relu"))
    for number, sign in enumerate((1, -1)):
        (data_set := tmp_path / f"test_data_set_{number}").mkdir()
        arrays = {"x": sign * np.abs(normal(2, 4)), "k": np.float32([2])}
        for position, (name, default) in enumerate(zip(names, arrays, strict=True)):
            tensor = onnx.numpy_helper.from_array(arrays[name or default], name)
            onnx.save_tensor(tensor, data_set / f"input_{position}.pb")
    assert verify(a, b, tmp_path / "test_data_set_0", only_inputs=True)
    assert "test_data_set_1" in verify(a, b, tmp_path, only_inputs=True).cause
    assert normfuse.optimize(a, samples=[tmp_path], dtype="float16").report.verdict
    (data_set / "input_0.pb").write_bytes(b"junk")
    with pytest.raises(NormfuseError, match="no ONNX tensor"):
        verify(a, b, tmp_path)


def test_generated_token_ids_hold_special_common_and_rare_ones():
    ids = guesses((InputSpec("input_ids", INT, (1, 128), 30522),), seed=0)[0].inputs["input_ids"]
    assert {0, 1, 2, 101, 102, 103, 30521} <= set(ids.flat) and ids.max() < 30522
    assert np.mean((ids > 103) & (ids < 3000)) > 0.15 and np.mean(ids > 10000) > 0.25


INCONCLUSIVE = {
    "constant": ("y = Mul(x, zero)", "y = Sub(x, x)"),
    "random": ("y = RandomNormalLike(x)", "y = RandomUniformLike(x)"),
    "noisy": ("m = Mul(x, huge) y = Sin(m)", "m = Mul(x, huge) y = Cos(m)"),
    "threshold": ("y = Slice(x, start, end, start)", "y = Identity(x)"),
}


@pytest.mark.parametrize("bodies", INCONCLUSIVE.values(), ids=INCONCLUSIVE)
def test_a_user_who_gave_inputs_is_not_told_to_give_them(folder, capsys, bodies):
    numbers = {"zero": np.float32(0), "huge": np.float32(3.3e8), "start": [0], "end": [9000]}
    a, b = (rows(each, **numbers) for each in bodies)
    onnx.save(a, "a.onnx")
    onnx.save(respelled(b), "b.onnx")
    np.save("x.npy", normal(4, 16))
    causes = []
    for given in ("", "--inputs x.npy"):
        _, text = command(f"verify a.onnx b.onnx --json {given}", capsys)
        causes.append(json.loads(text)["cause"] + " ".join(json.loads(text)["notes"]))
    assert " --inputs" in causes[0] and " --inputs" not in causes[1]
    assert "--" not in str(verify(a, b)) and "--" not in str(verify(a, b, normal(4, 16)))


def test_messages_name_only_options_that_the_commands_have():
    commands = typer.main.get_command(cli.app).commands
    flags = {name: {flag for p in each.params for flag in p.opts} for name, each in commands.items()}
    sources = (Path(normfuse.__file__).parent / "verification").rglob("*.py")
    named = {flag for path in sources for flag in re.findall(r"--[a-z][a-z0-9-]+", path.read_text())}
    assert {"--inputs", "--max-error"} <= named <= flags["verify"] & flags["optimize"]
    for flag in flags["optimize"] - {"model", "-o", "--output", "--report"}:
        keyword = re.search(r"`(\w+)", for_the_caller(f"give {flag}."))[1]
        assert keyword in normfuse.optimize.__annotations__


def test_python_gets_its_own_names():
    message = "Add --opset 13, --ready-for int8, --trust or --shape x=SIZES, at --atol 1e-05."
    assert str(NormfuseError(message)) == (
        'Add `opset=13`, `ready_for="int8"`, `trust=True` or `shapes={"x": SIZES}`, at `atol=1e-05`.'
    )
    with on_command_line():
        assert str(NormfuseError(message)) == message


def test_a_tokenizer_that_does_not_exist(folder):
    (folder / "one.txt").write_text("a text")
    ids = model("g (int64[N,L] input_ids) => (int64[N,L] y) { y = Neg(input_ids) }")
    with pytest.raises(NormfuseError, match="does not exist, so check the path"):
        verify(ids, ids, folder / "one.txt", tokenizer=folder / "missing.json")
