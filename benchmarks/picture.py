"""Draw the README's picture from the CSV files of the other benchmarks: python -m benchmarks.picture"""

import statistics
from collections.abc import Callable, Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.figures import FOLDER, read

OURS, OURS_TOO, PEER = "#0b62c4", "#7db4f0", "#a8a8a8"
Bars = Mapping[str, tuple[str, Sequence[float]]]
"""By the name of each tool: its colour, and its figure for each label."""


def draw(axes: Axes, title: str, labels: Sequence[str], bars: Bars, text: Callable[[float], str]) -> None:
    height = 0.8 / len(bars)
    for row, (tool, (colour, figures)) in enumerate(bars.items()):
        places = [place + row * height for place in range(len(labels))]
        drawn = axes.barh(places, figures, height, align="edge", color=colour, label=tool)
        axes.bar_label(drawn, list(map(text, figures)), padding=2, fontsize=8)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(yticks=[place + 0.4 for place in range(len(labels))], yticklabels=labels)
    axes.tick_params(length=0, labelbottom=False, which="both")
    axes.spines[:].set_visible(False)
    axes.margins(x=0.25, y=0.02)
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(-0.3, 0), frameon=False, fontsize=9)


def speedups(side: str, tools: Sequence[str], models: Sequence[str]) -> list[float]:
    """The best of `tools` on each of `models`, and then its median over all models."""
    best: dict[str, float] = {}
    for row in read(f"field-{side}"):
        if row["tool"] in tools and row["result"] == "right":
            best[row["model"]] = max(best.get(row["model"], 0), float(row["speedup"]))
    return [*(best[model] for model in models), statistics.median(best.values())]


def speed(axes: Axes, title: str, side: str, models: Mapping[str, str], tools: Mapping) -> None:
    bars = {name: (colour, speedups(side, each, list(models))) for name, (colour, each) in tools.items()}
    draw(axes, title, [*models.values(), "median of all"], bars, "{:.2f}x".format)


def errors(table: str, column: str, tool: str, models: Sequence[str]) -> list[str]:
    found = {row["model"]: row["error"] for row in read(table) if row[column] == tool}
    return [found[model] for model in models]


def float16(axes: Axes) -> None:
    models = {"flan_t5_small": "flan-t5-small", "flan_t5_base": "flan-t5-base", "smol_lm2": "SmolLM2"}
    models |= {"pythia_70m": "pythia-70m", "detr": "DETR", "whisper_tiny_encoder": "Whisper"}
    off_the_scale = 1000

    def percents(converter: str) -> list[float]:
        found = errors("float16", "converter", converter, list(models))
        return [off_the_scale if each == "NaN" else float(each.rstrip("%")) for each in found]

    bars = {
        "--dtype float16": (OURS, percents("--dtype float16 --inputs")),
        "ONNX Runtime's converter": (PEER, percents("ONNX Runtime's converter")),
    }
    axes.set_xscale("log")
    title = "Float16\nerror, log scale"
    draw(axes, title, list(models.values()), bars, lambda x: "NaN" if x == off_the_scale else f"{x:.3g}%")


def int8(axes: Axes) -> None:
    models = ["distilgpt2", "SmolLM2-135M", "pythia-70m", "MiniLM", "dinov2-small", "whisper-tiny"]
    tools = {"after --ready-for int8": (OURS, "ready_for"), "quantize_dynamic alone": (PEER, "defaults")}
    bars = {
        name: (colour, list(map(float, errors("int8", "tool", tool, models))))
        for name, (colour, tool) in tools.items()
    }
    axes.set_xscale("log")
    draw(axes, "Int8\nerror, log scale", models, bars, "{:.2g}".format)


def gate(axes: Axes) -> None:
    def share(column: str, sets: Sequence[str]) -> float:
        rows = [row for row in read("verifier-faults") if row["set"] in sets and row["case"][0] != "("]
        return sum(int(row[column]) for row in rows) / sum(int(row["pairs"]) for row in rows)

    faults, correct = ("fault in a norm", "hidden fault"), ("correct pair", "correct lossy pair")
    tools = {"normfuse verify": (OURS, "verify: different"), "Polygraphy": (PEER, "Polygraphy")}
    bars = {
        name: (colour, [1 - share(column, faults), share(column, correct)])
        for name, (colour, column) in tools.items()
    }
    draw(axes, "The gate\non planted pairs", ["faults\nmissed", "false\nalarms"], bars, "{:.0%}".format)


def main() -> None:
    figure = Figure(figsize=(13, 3.9), layout="constrained")
    in_torch, in_onnx, *others = figure.subplots(1, 5, width_ratios=(4, 4, 4, 4, 3))
    models = {"resnetv2_50x1_bit": "BiT", "resnet50_gn": "ResNet-50 GN", "unet2d": "U-Net"}
    models |= {"vae_decoder": "VAE decoder"}
    tools = {
        "normfuse": (OURS, ["normfuse"]),
        "normfuse, then torch.compile": (OURS_TOO, ["normfuse, compiled"]),
        "torch.compile with freezing": (PEER, ["torch.compile"]),
    }
    speed(in_torch, "Kernels\nover PyTorch, on a CPU", "torch", models, tools)
    models = {"mobileone_s0": "MobileOne", "repvgg_a0": "RepVGG"}
    models |= {"conv_tasnet": "Conv-TasNet", "convnextv2_atto": "ConvNeXt V2"}
    tools = {
        "normfuse": (OURS, ["normfuse"]),
        "with --target cpu": (OURS_TOO, ["normfuse cpu"]),
        "best of four other tools": (PEER, ["onnxslim", "onnxsim", "onnxscript", "ONNX Runtime"]),
    }
    speed(in_onnx, "Folds and kernels\nover ONNX Runtime", "onnx", models, tools)
    for panel, axes in zip((float16, int8, gate), others, strict=True):
        panel(axes)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "normfuse"}):
        figure.savefig(FOLDER / "gains.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
