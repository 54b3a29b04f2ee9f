import errno
import os
import pickle
import resource
import shutil
import tracemalloc
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx import files, validation

X = np.ones((1, 32), np.float32)


def chain(layers=2, width=32, seed=0):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(width, width)).astype(np.float32) for _ in range(layers)]
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(layers)],
        "chain",
        [helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["batch", width])],
        [helper.make_tensor_value_info(f"x{layers}", onnx.TensorProto.FLOAT, ["batch", width])],
        [numpy_helper.from_array(weight, f"w{i}") for i, weight in enumerate(weights)],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"labels": "cat, dog"})
    return model


def write_external(path, model=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or chain(), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def edit_data_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        if entry.key == key:
            entry.value = value
    path.write_bytes(model.SerializeToString())


def run(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source).run(None, {"x0": X})[0].tolist()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_an_untouched_model_keeps_its_bytes(tmp_path):
    files.save(files.load(chain()), tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx")
    assert list(contents(tmp_path)) == ["out.onnx"]
    for part in ("node", "initializer", "input", "output"):
        assert getattr(saved.graph, part) == getattr(chain().graph, part)
    assert saved.metadata_props == chain().metadata_props


def test_external_data_and_library_under_awkward_names(tmp_path):
    source = write_external(tmp_path / "моя папка" / "mo del [1].onnx")
    (tmp_path / "lib.so").write_bytes(b"library")
    out = source.with_name("模型 v2.onnx")
    files.save(files.load(source), out, tmp_path / "lib.so")
    onnx.checker.check_model(out, full_check=True)
    assert run(out) == run(chain())
    assert out.with_name("模型 v2.onnx.data").exists()
    assert out.with_name("模型 v2.ops.so").read_bytes() == b"library"


def test_to_proto_brings_the_weights_in(tmp_path):
    model = files.load(write_external(tmp_path / "m.onnx"))
    assert files.to_proto(model).graph.initializer == chain().graph.initializer


@pytest.mark.parametrize("dtype", [ir.DataType.BFLOAT16, ir.DataType.INT4, ir.DataType.BOOL])
def test_external_tensors_of_any_type_read_back(tmp_path, dtype):
    values = (np.arange(4099) % 7).astype(dtype.numpy())
    model = chain()
    model.graph.initializer.append(numpy_helper.from_array(values, "extra"))
    loaded = files.load(write_external(tmp_path / "m.onnx", model))
    np.testing.assert_array_equal(loaded.graph.initializers["extra"].const_value.numpy(), values)


@pytest.mark.parametrize("wrap", [lambda proto: proto, ir.from_proto])
def test_the_callers_model_stays_as_it_was(wrap):
    proto = chain()
    files.load(wrap(proto)).graph.initializers["w0"].name = "renamed"
    assert proto == chain()


def test_a_copy_shares_no_weights():
    model, weight = ir.from_proto(chain()), np.ones((32, 32), np.float32)
    model.graph.initializers["w0"].const_value = ir.Tensor(weight)
    assert not np.shares_memory(files.load(model).graph.initializers["w0"].const_value.numpy(), weight)


def test_a_classifiers_map_output_keeps_its_type():
    model = chain()
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    zipped = helper.make_node("ZipMap", ["x2"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=range(32))
    model.graph.node.append(zipped)
    scores = helper.make_map_type_proto(onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(helper.make_value_info("scores", helper.make_sequence_type_proto(scores)))
    assert files.to_proto(files.load(model).clone()).graph.output == model.graph.output


def test_unsorted_nodes_are_sorted():
    model = chain()
    model.graph.node.reverse()
    assert [node.outputs[0].name for node in files.load(model).graph] == ["x1", "x2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (chain().SerializeToString()[:3000], "truncated"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"\x08\x07", "not a whole ONNX model"),
        (pickle.dumps({"weight": [1.0]}), "pickled checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
    ids=["empty", "truncated", "text", "header", "pickle", "lfs"],
)
def test_bad_files_are_refused(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(NormfuseError, match=message):
        files.load(tmp_path / "m.onnx")


def test_what_is_no_model_file_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "torch.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    with (tmp_path / "huge.onnx").open("wb") as huge:
        huge.truncate(2**31)
    cases = {"gone.onnx": "no such file", ".": "not a file", "torch.pt": "pickled", "huge.onnx": "2 GiB"}
    for name, message in cases.items():
        with pytest.raises(NormfuseError, match=message):
            files.load(tmp_path / name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.initializer.pop(), "'w1', which nothing computes"),
        (lambda graph: setattr(graph.initializer[0], "raw_data", b"1234"), "does not fit its shape"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 99), "not valid ONNX"),
        (lambda graph: graph.node.append(graph.node[0]), "redeclared"),
        (lambda graph: graph.node[0].input.append("x2"), "cycle"),
        (lambda graph: graph.sparse_initializer.add(), "sparse"),
    ],
)
def test_broken_graphs_are_refused(damage, message):
    model = chain()
    damage(model.graph)
    with pytest.raises(NormfuseError, match=message):
        files.load(model)


def nested(depth):
    model = chain()
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="Nest", domain="custom", output=[f"n{level}"])
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
    graph.node.add(op_type="Relu", input=["x0"], output=["deepest"])
    return model


def test_nesting_is_limited(tmp_path):
    files.save(files.load(nested(validation.MAX_NESTING)), tmp_path / "m.onnx")
    for depth in (validation.MAX_NESTING + 1, 200):
        (tmp_path / "m.onnx").write_bytes(nested(depth).SerializeToString())
        with pytest.raises(NormfuseError, match="more than 24 deep"):
            files.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(("step", "message"), [(0, "calls itself"), (1, "more than 1,000,000 nodes")])
def test_functions_may_not_expand_without_bound(step, message):
    model = chain()
    for level in range(7):
        calls = [
            helper.make_node(f"f{level + step}", [f"v{i}"], [f"v{i + 1}"], domain="f") for i in range(10)
        ]
        model.functions.append(helper.make_function("f", f"f{level}", ["v0"], ["v10"], calls, []))
    with pytest.raises(NormfuseError, match=message):
        files.load(model)


def test_missing_or_short_external_data_is_refused(tmp_path):
    path = write_external(tmp_path / "m.onnx")
    with pytest.raises(NormfuseError, match="pass the path"):
        files.load(onnx.load(path, load_external_data=False))
    os.truncate(tmp_path / "m.onnx.data", 5000)
    with pytest.raises(NormfuseError, match="ends before 'w1'"):
        files.load(path)
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(NormfuseError, match="is missing"):
        files.load(path)


@pytest.mark.parametrize("location", ["../outside", "{root}/outside", "link"])
@pytest.mark.parametrize("opened", [str, ir.load])
def test_data_outside_the_folder_is_refused(tmp_path, location, opened):
    path = write_external(tmp_path / "model" / "m.onnx")
    shutil.copy(path.with_name("m.onnx.data"), tmp_path / "outside")
    path.with_name("link").symlink_to(tmp_path / "outside")
    edit_data_entry(path, "location", location.format(root=tmp_path))
    with pytest.raises(NormfuseError, match="outside the model's folder"):
        files.load(opened(path))


@pytest.mark.parametrize("opened", [str, ir.load])
def test_a_hugging_face_cache_loads(tmp_path, opened):
    path = write_external(tmp_path / "snapshots" / "revision" / "onnx" / "m.onnx")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    assert run(files.to_proto(files.load(opened(path)))) == run(chain())


def test_saving_over_the_input_twice(tmp_path):
    path = write_external(tmp_path / "m.onnx")
    path.chmod(0o600)
    model = files.load(path)
    model.graph.initializers.add(model.graph.initializers.pop("w0"))  # The offsets change.
    for _ in range(2):
        files.save(model, path)
        assert run(path) == run(files.to_proto(model)) == run(chain())
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_data_of_a_renamed_model_is_not_overwritten(tmp_path):
    backup = write_external(tmp_path / "m.onnx").rename(tmp_path / "backup.onnx")
    files.save(files.load(write_external(tmp_path / "new.onnx", chain(seed=1))), tmp_path / "m.onnx")
    assert run(backup) == run(chain())
    assert run(tmp_path / "m.onnx") == run(chain(seed=1))


def test_a_disk_that_fills_up_damages_nothing(tmp_path):
    path = write_external(tmp_path / "m.onnx")
    model, before = files.load(path), contents(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(NormfuseError, match="file too large"):
            files.save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", range(5))
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")])
def test_a_fault_between_any_two_moves_damages_nothing(tmp_path, monkeypatch, moves, fault):
    path = write_external(tmp_path / "out" / "m.onnx")
    model = files.load(write_external(tmp_path / "new.onnx", chain(seed=1)))
    before, replace, allowed = contents(path.parent), os.replace, [True] * moves

    def failing(source, target):
        replace(source, target)
        if not allowed:
            raise fault
        allowed.pop()

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises((KeyboardInterrupt, NormfuseError)):
        files.save(model, path, library=tmp_path / "new.onnx")
    assert contents(path.parent) == before


def test_a_broken_result_is_not_written(tmp_path):
    model = files.load(chain())
    del model.graph.initializers["w0"]
    with pytest.raises(NormfuseError, match="nothing computes"):
        files.save(model, tmp_path / "m.onnx")
    assert not contents(tmp_path)


@pytest.mark.parametrize("changed", [0, 40])
def test_weights_pass_through_one_at_a_time(tmp_path, changed):
    path = write_external(tmp_path / "m.onnx", chain(layers=40, width=256))
    tracemalloc.start()
    model = files.load(path).clone()
    for value in list(model.graph.initializers.values())[:changed]:
        old = value.const_value
        value.const_value = ir.LazyTensor(lambda old=old: ir.Tensor(old.numpy() * 2), old.dtype, old.shape)
    files.save(model, tmp_path / "out.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.with_name("m.onnx.data").stat().st_size / 4
