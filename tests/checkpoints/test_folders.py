"""From a checkpoint's folder to one that its own library loads in float16."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import normfuse
from benchmarks import planted
from normfuse.cli import main
from normfuse.driver.checkpoints.folder import Checkpoint

PROMPTS = "The old bridge was closed for repairs.\nWhy does ice float?\n"


def run(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def inputs_for(model, folder):
    if hasattr(model, "decode"):
        np.savez(file := folder / "image.npz", **planted.draw(model))
    else:
        (file := folder / "prompts.txt").write_text(PROMPTS)
    return file


@torch.no_grad()
def error_after_half(model, folder):
    unseen, half = planted.draw(model), type(model).from_pretrained(folder).half()
    found = half(**{name: x.half() if x.is_floating_point() else x for name, x in unseen.items()})[0]
    wanted = model.float()(**unseen)[0]
    return float((found - wanted).abs().max() / wanted.abs().max())


@pytest.fixture
def llama(tmp_path):
    model = planted.llama()
    return model, planted.save(model, tmp_path / "in"), inputs_for(model, tmp_path)


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


@pytest.mark.parametrize(
    ("name", "stored"), [*((name, torch.float32) for name in planted.MODELS), ("gemma3", torch.bfloat16)]
)
def test_a_planted_model_holds_after_a_plain_cast(name, stored, tmp_path):
    model = planted.MODELS[name]()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(stored)
    source, out = planted.save(model, tmp_path / "in"), tmp_path / "out"
    before, inputs = contents(source), inputs_for(model, tmp_path)
    assert run("optimize", source, "-o", out, "--dtype", "float16", "--inputs", inputs) == 0
    assert contents(source) == before and contents(out).keys() == before.keys()
    assert error_after_half(model, out) < 0.01 and not error_after_half(model, source) < 0.05
    assert Checkpoint(out).stored_type() == torch.float16
    assert not json.loads((out / "config.json").read_text()).get("force_upcast")


def test_all_beside_the_weights_is_copied_and_the_config_only_edited(llama, tmp_path):
    _, source, prompts = llama
    edit_config(source, a_field_of_the_owner=[1])
    for name in ("README.md", "templates/tools.jinja", "pytorch_model.bin", "onnx/model.onnx", ".git/HEAD"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    normfuse.optimize(source, samples=[prompts], dtype="float16").save(out := tmp_path / "out")
    ours, theirs = contents(out), contents(source)
    assert theirs.keys() - ours.keys() == {"pytorch_model.bin", "onnx/model.onnx", ".git/HEAD"}
    assert {name for name in ours if ours[name] != theirs[name]} == {"config.json", "model.safetensors"}
    new, old = (json.loads(each["config.json"]) for each in (ours, theirs))
    assert {name for name in new | old if new[name] != old[name]} == {"dtype", "rms_norm_eps"}


def test_inspect_and_verify_take_folders(llama, tmp_path, capsys):
    model, source, prompts = llama
    assert run("inspect", source, "--inputs", prompts) == 0
    assert "would overflow in 2 layers, first in model.layers.1.mlp.down_proj" in capsys.readouterr().out
    out = tmp_path / "out"
    assert run("optimize", source, "-o", out, "--dtype", "float16") == 0
    assert "Inconclusive" in capsys.readouterr().out
    planted.save(model.half(), cast := tmp_path / "cast")
    pairs = ((out, "--inputs", prompts), (out,), (cast, "--inputs", prompts), (source,))
    assert [run("verify", source, *pair) for pair in pairs] == [0, 3, 1, 0]


def test_a_ready_checkpoint_keeps_its_type_and_its_function(llama, tmp_path):
    model, source, prompts = llama
    normfuse.optimize(source, samples=[prompts], ready_for="float16").save(out := tmp_path / "out")
    unseen = planted.draw(model)
    assert torch.equal(type(model).from_pretrained(out)(**unseen).logits, model(**unseen).logits)
    assert error_after_half(model, out) < 0.01


def test_what_no_config_can_say_is_refused(tmp_path, capsys):
    model = planted.llama()
    model.model.layers[0].mlp.gate_proj.weight.data *= 1e6
    source, prompts = planted.save(model, tmp_path / "in"), inputs_for(model, tmp_path)
    assert run("optimize", source, "-o", tmp_path / "out", "--dtype", "float16", "--inputs", prompts) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "model.layers.0.mlp.gate_proj reaches" in said and "an operand of silu" in said
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "prompts.txt"]


def test_an_overflow_that_a_tanh_absorbs_is_no_obstacle(tmp_path):
    model = planted.t5()
    model.encoder.block[0].layer[1].DenseReluDense.wi_0.weight.data *= 30
    source, prompts = planted.save(model, tmp_path / "in"), inputs_for(model, tmp_path)
    assert normfuse.optimize(source, samples=[prompts], dtype="float16").report.verdict


def test_a_result_beyond_the_budget_is_refused(llama):
    with pytest.raises(normfuse.NormfuseError, match=r"above the budget of 0\.001%"):
        normfuse.optimize(llama[1], samples=[llama[2]], dtype="float16", max_error=1e-5)


def test_what_was_written_is_loaded_again(llama, tmp_path, monkeypatch):
    result, write = normfuse.optimize(llama[1], samples=[llama[2]], dtype="float16"), Checkpoint.write
    monkeypatch.setattr(Checkpoint, "write", lambda self, model, _, *rest: write(self, model, {}, *rest))
    with pytest.raises(normfuse.NormfuseError, match="does not load what was written"):
        result.save(tmp_path / "out", reports=[tmp_path / "report.json"])
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "prompts.txt"]


def test_nothing_is_overwritten(llama, tmp_path):
    _, source, prompts = llama
    (tmp_path / "link").symlink_to(source)
    before, out = contents(tmp_path), tmp_path / "out"
    for where in (
        [source],
        [tmp_path / "link"],
        [tmp_path],
        [prompts],
        [out, "--report", source / "config.json"],
    ):
        assert run("optimize", source, "--dtype", "float16", "-o", *where) == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"architectures": ["pipeline"]}, "has no model pipeline"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"attn_implementation": "someone/kernel"}, "trust=True"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(llama, fields, message):
    edit_config(llama[1], **fields)
    with pytest.raises(normfuse.NormfuseError, match=message):
        normfuse.inspect(llama[1])


def test_texts_need_a_tokenizer_that_is_there(llama):
    (llama[1] / "tokenizer.json").unlink()
    with pytest.raises(normfuse.NormfuseError, match=r"No tokenizer\.json lies beside"):
        normfuse.inspect(llama[1], samples=[llama[2]])


def test_a_damaged_file_and_a_pipeline_are_refused(llama, tmp_path):
    (llama[1] / "model.safetensors").write_bytes(b"version https")
    with pytest.raises(normfuse.NormfuseError, match="is damaged"):
        normfuse.inspect(llama[1])
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(normfuse.NormfuseError, match="give one of its parts: in"):
        normfuse.inspect(tmp_path)


def test_its_own_code_runs_only_with_trust(llama, tmp_path, monkeypatch):
    model, source, prompts = llama
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    code = (
        f"open({str(mark := tmp_path / 'ran')!r}, 'w').close()\nfrom transformers import LlamaForCausalLM\n"
    )
    (source / "own.py").write_text(f"{code}class Own(LlamaForCausalLM): pass\n")
    edit_config(source, architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    command = ("optimize", source, "-o", out := tmp_path / "out", "--dtype", "float16", "--inputs", prompts)
    assert run(*command) == 2 and not mark.exists()
    assert run(*command, "--trust") == 0 and mark.exists()
    assert (out / "own.py").exists() and error_after_half(model, out) < 0.01


def test_a_hub_id_is_fetched_unless_such_a_folder_is_here(llama, tmp_path, monkeypatch):
    shutil.copytree(llama[1], tmp_path / "snapshot" / "part")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or tmp_path / "snapshot"
    )
    monkeypatch.chdir(tmp_path)
    assert normfuse.inspect(Path("owner/model-0.5B/part")).narrowing.findings.overflows
    for missing in ("in/absent", "owner/model.onnx"):
        with pytest.raises(normfuse.NormfuseError):
            normfuse.inspect(missing)
    assert set(asked) == {"owner/model-0.5B"}


def test_a_vision_tower_gets_a_picture_and_follows_the_stream(tmp_path):
    import transformers as tr
    from tokenizers import Tokenizer

    text = planted.gemma3()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, first = sizes | {"image_size": 8, "patch_size": 2}, planted.WORDS - 3
    config = tr.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4, image_token_index=first
    )
    model = tr.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 1e4)
    source = planted.save(model, tmp_path / "in")
    marks = {f"{kind}_token": chr(first + number) for number, kind in enumerate(("image", "boi", "eoi"))}
    backend = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer = tr.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=marks)
    pictures = tr.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    tr.Gemma3Processor(pictures, tokenizer, f"{marks['boi_token']} Look.", 4).save_pretrained(source)
    result = normfuse.optimize(source, samples=[inputs_for(model, tmp_path)], dtype="float16")
    assert (
        result.report.verdict.status == "inconclusive" and "generated input 1" in result.report.verdict.cases
    )
    ids, pixels = torch.tensor([[5, *[first] * 4, 6, 7]]), torch.rand(1, 3, 8, 8)
    with torch.no_grad():
        found, wanted = result.model(ids, pixels.half()).logits, model(ids, pixels).logits
    assert (found - wanted).abs().max() < 0.01 * wanted.abs().max()
