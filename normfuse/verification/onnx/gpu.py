"""Whether ONNX Runtime can run on a GPU here."""

import io
from contextlib import redirect_stdout
from functools import cache
from importlib.metadata import distributions

import onnx.parser
import onnxruntime as ort

PROVIDER = "CUDAExecutionProvider"
# Both packages install the same files, so whichever came last has overwritten the other.
REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
OVERWRITTEN = f"onnxruntime has overwritten onnxruntime-gpu, which `{REINSTALL}` mends"
CPU_BUILD = "this build of ONNX Runtime has no CUDA provider"
FATAL_ONLY = 4

AS_DEPLOYED = {"arena_extend_strategy": "kSameAsRequested"}
"""The CUDA provider's default options, except that its arena does not double each time that it grows."""
FOR_THE_CHECK = AS_DEPLOYED | {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
"""The options for a check: no TF32, and no search of cuDNN's algorithms, which costs time and memory."""


@cache
def obstacle() -> str | None:
    """Why ONNX Runtime cannot run on a GPU here, as a clause. None if it can."""
    if PROVIDER not in ort.get_available_providers():
        return OVERWRITTEN if list(distributions(name="onnxruntime-gpu")) else CPU_BUILD
    text = '<ir_version: 8, opset_import: ["": 17]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    with redirect_stdout(io.StringIO()):  # What it prints would spoil a JSON result.
        ort.preload_dlls()  # Finds the CUDA and cuDNN that pip installed.
    try:
        model = onnx.parser.parse_model(text).SerializeToString()
        session = ort.InferenceSession(model, options, [PROVIDER], enable_fallback=False)
    except Exception as error:  # Its exceptions have no common base.
        cause = " ".join(str(error).rpartition("CUDA failure")[2].partition(";")[0].split())
        return f"ONNX Runtime's CUDA provider does not start ({cause:.200})"
    # Without its libraries the provider is left out, with no error.
    if PROVIDER not in session.get_providers():
        return "ONNX Runtime's CUDA provider cannot load the driver, CUDA or cuDNN"
    return None
