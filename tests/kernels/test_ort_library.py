import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from normfuse.errors import NormfuseError
from normfuse.formats.onnx_node import DOMAIN, VERSION, node_for
from normfuse.kernels import ort_library
from normfuse.kernels.ort_library import cpu, library_for
from tests.kernels.cases import ADJACENT, BLOCK, CASES, GROUP, LAYER, PADDED, T5, Case, assert_right

SOURCES = Path(ort_library.__file__).parent


def model_of(case, *, declare_ranks=True, device="cpu"):
    def value(name, array):
        shape = ir.Shape([1 if size == 1 else None for size in array.shape]) if declare_ranks else None
        return ir.val(name, ir.DataType.from_numpy(array.dtype), shape)

    operands = case.operands()
    inputs = list(map(value, case.spec.operands, operands))
    names = case.spec.outputs
    outputs = [value(name, np.empty(case.shape, operands[0].dtype)) for name in names]
    op_type, attributes = node_for(case.spec, device)
    node = ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": 17, DOMAIN: VERSION}, name="g")
    return ir.Model(graph, ir_version=10)


def session_of(model, library=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.register_custom_ops_library(str(library or library_for(model)))
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def run(session, case):
    return session.run(None, dict(zip(case.spec.operands, case.operands(), strict=True)))


# ONNX Runtime's Python binding takes no bfloat16 arrays.
@pytest.mark.parametrize(
    "case", [case for case in CASES + ADJACENT if case.spec.dtype != "bfloat16"], ids=str
)
def test_gives_the_formula(case):
    assert_right(case.spec, case.operands(), run(session_of(model_of(case)), case))


@pytest.mark.parametrize("is_read_later", [False, True])
def test_overwrites_only_what_nothing_else_reads(is_read_later):
    case = Case(replace(T5, dtype="float32", rounds_before_weight=False), (33, 520))
    model = model_of(case)
    graph, kernel = model.graph, model.graph[0]

    def negated(value):
        node = ir.node("Neg", [value], outputs=[ir.val(f"-{value.name}", value.dtype, ir.Shape(case.shape))])
        graph.append(node)
        return node.outputs[0]

    for value in (*graph.inputs[:2], *graph.outputs):
        value.shape = ir.Shape(case.shape)
    for index in range(2):
        kernel.replace_input_with(index, negated(graph.inputs[index]))
    graph.outputs[:] = map(negated, kernel.outputs)
    if is_read_later:
        later = ir.val("later", ir.DataType.FLOAT)
        graph.append(ir.node("Sum", [*kernel.inputs[:2], graph.outputs[1]], outputs=[later]))
        graph.outputs.append(later)
    graph.sort()
    x, residual, weight = case.operands()
    y, total, *nothing = run(session_of(model), case)
    assert_right(case.spec, [-x, -residual, weight], [-y, -total])
    assert not np.any(nothing)


def test_one_session_takes_any_shape():
    cases = [case for case in CASES if case.spec == GROUP]
    session = session_of(model_of(cases[0], declare_ranks=False))
    for case in cases:
        assert_right(GROUP, case.operands(), run(session, case))
    assert run(session, Case(GROUP, (0, 30, 4)))[0].shape == (0, 30, 4)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case(BLOCK, (2, 78)), "number of channels"),
        (Case(BLOCK, (2, 77), {"residual": (3, 77)}), "do not broadcast"),
        (Case(BLOCK, (2, 77), {"weight": (76,)}), "one element a channel"),
        (Case(BLOCK, (2, 77), {"scale": (1, 2, 77)}), "more axes"),
        (Case(PADDED, (2, 6, 2, 9)), "too small for its padding"),
        (Case(PADDED, (2, 6, 9)), "too few axes"),
    ],
    ids=str,
)
def test_refuses_shapes_that_do_not_fit(case, cause):
    with pytest.raises(Exception, match=cause):
        run(session_of(model_of(case, declare_ranks=False)), case)


def test_libraries_of_several_models_share_a_process():
    cases = [Case(LAYER, (2, 768)), Case(T5, (2, 520))]
    models = [model_of(case) for case in cases]
    for case, session in zip(cases, list(map(session_of, models)), strict=True):
        assert_right(case.spec, case.operands(), run(session, case))
    with pytest.raises(Exception, match="not a registered function/op"):
        session_of(models[0], library_for(models[1]))


def test_a_model_without_kernels_needs_no_library():
    assert library_for(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)) is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_needs_only_the_c_library():
    library = library_for(model_of(Case(LAYER, (2, 768))))
    listing = subprocess.check_output(["readelf", "-d", library], text=True)
    needed = re.findall(r"NEEDED.*\[(\w+)", listing)
    assert "libc" in needed and set(needed) <= {"libc", "libdl", "libpthread", "ld"}


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "there is no no-such-cc"), ("false", "could not")]
)
def test_names_a_compiler_that_is_missing_or_broken(monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(NormfuseError, match=cause):
        library_for(model_of(Case(replace(LAYER, eps=0.25), (2, 768))))


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("micromamba"), reason="fetches the real header with micromamba")
def test_declares_what_the_real_header_does(tmp_path):
    fetch = ["micromamba", "create", "-qy", "--no-deps", "-c", "conda-forge", "onnxruntime-cpp>=1.24"]
    subprocess.run([*fetch, "-p", tmp_path / "env"], check=True)
    real = next(tmp_path.rglob("onnxruntime_c_api.h"))
    ours = (SOURCES / "ort_api.h").read_text()

    facts = [*re.findall(r"(\w+) = \d", ours), "sizeof(OrtCustomOp)"]
    for struct, body in re.findall(r"struct (\w+) \{(.*?)\n\}", ours, re.DOTALL):
        facts += [f"offsetof({struct}, {member})" for member in re.findall(r"\(\*(\w+)\)", body)]
    assert "offsetof(OrtApi, KernelContext_ParallelFor)" in facts
    prints = "".join(f'printf("{fact} %d\\n", (int){fact});' for fact in facts)
    (tmp_path / "facts.c").write_text(f"#include <stdio.h>\n#include <stddef.h>\nint main() {{ {prints} }}")

    def facts_under(header):
        subprocess.run(["cc", "-include", header, "facts.c", "-o", "facts"], cwd=tmp_path, check=True)
        return subprocess.check_output([tmp_path / "facts"], text=True).splitlines()

    assert facts_under(SOURCES / "ort_api.h") == facts_under(real)

    # The signatures agree if the glue compiles against the real header without a warning.
    for name in (*ort_library.GLUE, "cpu.c"):
        shutil.copy(SOURCES / name, tmp_path)
    (tmp_path / "ort_api.h").write_text(f'#include "{real}"')
    (tmp_path / "cpu_kernels.h").write_bytes(cpu.files([])["cpu_kernels.h"])
    sources = [name for name in (*ort_library.GLUE, "cpu.c") if name.endswith(".c")]
    subprocess.run(["cc", "-Wall", "-Werror", "-fsyntax-only", *sources], cwd=tmp_path, check=True)
