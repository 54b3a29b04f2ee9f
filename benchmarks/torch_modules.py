"""What an optimized module gains in the ways that people use one: python -m benchmarks.torch_modules

eager     tiny modules, or any of the zoo, with the time of `optimize` and the memory that folds keep
generate  `generate()` of pretrained models, which are downloaded
serving   the graphs that are traced inside 50 varied `generate()` calls, after one has warmed the model up
"""

import argparse
import gc
import random
import time
import warnings
from functools import partial

import torch
import transformers
from torch import nn

import normfuse
from benchmarks import zoo
from benchmarks.figures import record
from normfuse.modules import weights
from normfuse.support.timing import compare

TOKENS = 16


def mlp():
    layers = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(8, 64)


TINY = {
    "linear": lambda: (nn.Linear(64, 64), torch.randn(8, 64)),
    "linear_bn": lambda: (nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)), torch.randn(8, 64)),
    "mlp": mlp,
    "encoder_layer": lambda: (
        nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True),
        torch.randn(1, 32, 256),
    ),
}
GENERATORS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M": transformers.AutoModelForCausalLM,
    "google/flan-t5-small": transformers.AutoModelForSeq2SeqLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}


def build(name):
    if name not in TINY:
        return zoo.module(name)
    model, x = TINY[name]()
    return model.eval(), (x,)


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def speed(times, seconds_to_optimize):
    return {
        "eager ms": f"{times.baseline_seconds * 1e3:.3g}",
        "over eager": f"{times.speedup:.2f}",
        "optimize seconds": f"{seconds_to_optimize:.1f}",
    }


def eager(name, options):
    model, inputs = build(name)
    earlier = set(weights._shared)
    result, seconds = timed(partial(normfuse.optimize, model, inputs, verify=options.verify))
    gc.collect()  # The weights of rewrites that lost their trial.
    times = compare(partial(model, *inputs), partial(result.model, *inputs), seconds=options.seconds)
    kept = sum(tensor.nbytes for key, tensor in weights._shared.items() if key not in earlier)
    whole = sum(tensor.nbytes for tensor in model.state_dict().values())
    return speed(times, seconds) | {"extra memory": f"{kept / whole:.0%}"}


def generate(name, options):
    model = GENERATORS[name].from_pretrained(name, dtype=torch.float32).eval()
    prompt = torch.randn(1, 80, 3000) if "whisper" in name else torch.arange(100, 108)[None]

    def run(model):
        return model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)

    result, seconds = timed(partial(normfuse.optimize, model, run, verify=options.verify))
    assert torch.equal(run(result.model), run(model)), "other tokens"
    times = compare(partial(run, model), partial(run, result.model), seconds=options.seconds, min_pairs=4)
    others = sum(sum(row.unoptimized.values()) for row in result.report.coverage())
    return speed(times, seconds) | {"graphs": graph_count(result), "calls unoptimized": others}


def prompts(count, padding):
    """Batches of 1 to 4 prompts of 2 to 40 tokens. With `padding`, a batch's prompts differ in length."""
    chance = random.Random(0)
    for _ in range(count):
        batch, length = chance.randint(1, 4), chance.randint(2, 40)
        mask = torch.ones(batch, length, dtype=torch.int64)
        if batch > 1 and chance.random() < padding:
            mask[1, : chance.randrange(1, length)] = 0
        tokens = torch.randint(100, 1000, (batch, length))
        yield {"input_ids": tokens, "attention_mask": mask, "max_new_tokens": chance.randint(2, 6)}


def serving(name, options):
    """The warm-up is one prompt. Batches are never padded, always, or half of the time."""
    model, found = GENERATORS[name].from_pretrained(name, dtype=torch.float32).eval(), {}
    first = {"input_ids": torch.arange(100, 108)[None], "attention_mask": torch.ones(1, 8, dtype=torch.int64)}
    for label, padding in (("unpadded", 0), ("padded", 1), ("mixed", 0.5), ("frozen", 0.5)):
        result = normfuse.optimize(
            model, lambda m: m.generate(**first, max_new_tokens=2), verify=options.verify
        )
        served = normfuse.freeze(result.model) if label == "frozen" else result.model
        before = graph_count(result)
        for number, prompt in enumerate(prompts(50, padding)):
            tokens = served.generate(**prompt)
            assert number % 10 or torch.equal(tokens, model.generate(**prompt)), "other tokens"
        found[label] = graph_count(result) - before
    return found


def graph_count(result):
    return sum(len(row.graphs) for row in result.report.coverage())


def main():
    jobs = {
        "eager": (eager, TINY),
        "generate": (generate, GENERATORS),
        "serving": (serving, ["distilbert/distilgpt2", "google/flan-t5-small"]),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("names", nargs="*", help="of models; all by default")
    parser.add_argument("--seconds", type=float, default=1, help="for each comparison")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    job, names = jobs[options.job]
    for name in options.names or names:
        with torch.no_grad():
            record(f"modules-{options.job}", {"model": name}, job(name, options))


if __name__ == "__main__":
    main()
