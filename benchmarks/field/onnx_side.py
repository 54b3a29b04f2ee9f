"""The ONNX tools, each from file to file. Their results run in ONNX Runtime at its default level."""

import io
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort
import onnxscript.optimizer
import onnxsim
import onnxslim

import normfuse
from benchmarks import zoo
from benchmarks.field.measure import Run, Tool
from normfuse.formats.onnx_node import DOMAIN
from normfuse.frontends.onnx.files import library_path

_Level = ort.GraphOptimizationLevel
_REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceSumSquare"}
_PLUMBING = {"Add", "Mul", "Div", "Reciprocal", "Cast", "Reshape", "Transpose", "Expand", "Clip"}


def _normfuse(target: str, source: Path, out: Path) -> Path:
    normfuse.optimize(source, target=target, ready_for="float32", verify=False).save(out)
    return out


def _onnxslim(source: Path, out: Path) -> Path:
    with redirect_stdout(io.StringIO()):
        onnxslim.slim(str(source), str(out))
    return out


def _onnxsim(source: Path, out: Path) -> Path:
    onnx.save(onnxsim.simplify(onnx.load(source))[0], out)
    return out


def _onnxscript(source: Path, out: Path) -> Path:
    ir.save(onnxscript.optimizer.optimize(ir.load(source)), out, external_data=f"{out.name}.data")
    return out


def _onnxruntime(source: Path, out: Path) -> Path:
    """The extended level is the highest whose result is not tied to this processor."""
    options = _options(_Level.ORT_ENABLE_EXTENDED)
    options.optimized_model_filepath = str(out)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    ort.InferenceSession(source, options)
    return out


TOOLS = {
    "original": Tool("onnxruntime", lambda source, out: source),
    "normfuse": Tool("normfuse", partial(_normfuse, "portable")),
    "normfuse cpu": Tool("normfuse", partial(_normfuse, "cpu")),
    "onnxslim": Tool("onnxslim", _onnxslim),
    "onnxsim": Tool("onnxsim", _onnxsim),
    "onnxscript": Tool("onnxscript", _onnxscript),
    "ONNX Runtime": Tool("onnxruntime", _onnxruntime),
}


class Subject:
    def __init__(self, name: str) -> None:
        self._source, self.inputs = zoo.onnx_export(name)
        self._scratch = tempfile.TemporaryDirectory()
        self.expected = self._in_onnxruntime(self._source, _Level.ORT_DISABLE_ALL)()
        self.original = self.runner(self._source)

    def optimize(self, tool: Tool) -> Path:
        return tool.apply(self._source, Path(tempfile.mkdtemp(dir=self._scratch.name), "model.onnx"))

    def runner(self, path: Path) -> Run:
        return self._in_onnxruntime(path, _Level.ORT_ENABLE_ALL)

    def _in_onnxruntime(self, path: Path, level: ort.GraphOptimizationLevel) -> Run:
        options = _options(level)
        if library_path(path).exists():
            options.register_custom_ops_library(str(library_path(path)))
        return partial(ort.InferenceSession(path, options).run, None, self.inputs)

    def norms(self, path: Path) -> int:
        """Counted without normfuse's recognizer, and so that spelling a norm out does not hide it."""
        nodes = ir.load(path).graph.all_nodes()
        return sum(_takes_statistics(node) or _is_lone_scaling(node) for node in nodes)


def _options(level: ort.GraphOptimizationLevel) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.log_severity_level = 3
    # Otherwise the idle session's threads spin while the other is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _takes_statistics(node: ir.Node) -> bool:
    if node.op_type == "Sqrt":
        return any(source.op_type in _REDUCTIONS for source in _sources(node, steps=3))
    return node.domain == DOMAIN or "Norm" in node.op_type or node.op_type in ("Scaler", "ReduceL2")


def _is_lone_scaling(node: ir.Node) -> bool:
    """A product with a constant vector that is not the weight of a norm just before it."""
    if node.op_type not in ("Mul", "Div"):
        return False
    constants = [value.const_value for value in node.inputs if value.const_value is not None]
    by_vector = any(sum(size > 1 for size in constant.shape) == 1 for constant in constants)
    return by_vector and not any(map(_takes_statistics, _sources(node, steps=5)))


def _sources(node: ir.Node, steps: int) -> list[ir.Node]:
    """What the node reads, directly or through plain arithmetic."""
    direct = list(node.predecessors())
    through = [source for source in direct if steps > 1 and source.op_type in _PLUMBING]
    return direct + [further for source in through for further in _sources(source, steps - 1)]
