"""Measure size against KL divergence for our 4-bit checkpoints and llama.cpp's, and draw them.

llama.cpp's weights are decoded into a float checkpoint, so that `bnb eval` scores every row alike.
All keep the embedding in 16 bits. Needs gguf, torch, safetensors and matplotlib, and SmolLM2.
Whatever is in the folder --work already is used again.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf_files
import matplotlib.pyplot as plt

PEERS = ["Q4_K_M", "IQ4_NL", "Q4_0", "Q5_K_M"]
PLAIN = "bnb-rs, plain NF4"
CALIBRATED = "bnb-rs, calibrated"
PEER = "llama.cpp"
# The colour and the marker of each curve.
STYLES = {PLAIN: ("#bf8700", "^"), CALIBRATED: ("#1f6feb", "o"), PEER: ("#6e7781", "s")}


class Row(NamedTuple):
    curve: str
    name: str
    bits: float
    scores: Any


def run(*command: object) -> bytes:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


def score(args: argparse.Namespace, model: Path, folder: Path) -> Any:
    options = ["--against", model, "--text", args.text, "--windows", args.windows, "--json"]
    return json.loads(run(args.bnb, "eval", folder, *options))


def ours(args: argparse.Namespace, model: Path, folder: Path, flags: list[str]) -> Any:
    """The bits and the scores of what `bnb quantize` makes with these flags."""
    if not folder.exists():
        run(args.bnb, "quantize", model, folder, "--quant", "nf4", *flags)
    tensors = json.loads(run(args.bnb, "inspect", folder, "--json"))["tensors"]
    linear = [tensor for tensor in tensors if tensor["name"].endswith("_proj.weight")]
    stored_bytes = sum(tensor["bytes"] for tensor in linear)
    weights = sum(tensor["shape"][0] * tensor["shape"][1] for tensor in linear)
    return 8 * stored_bytes / weights, score(args, model, folder)


def peer(args: argparse.Namespace, model: Path, folder: Path, kind: str) -> Any:
    """The same for one of llama.cpp's types, with an importance matrix."""
    floats = folder.with_name("f16.gguf")
    matrix = folder.with_name("imatrix.gguf")
    quantized = folder.with_name("quantized.gguf")
    if not matrix.exists():
        gguf_files.encode(model, floats)
        source = ["-m", floats, "-f", args.importance_text, "--chunks", 24, "--no-ppl"]
        run(args.llama / "llama-imatrix", *source, "-o", matrix)
    options = ["--token-embedding-type", "f16", "--imatrix", matrix]
    run(args.llama / "llama-quantize", *options, floats, quantized, kind)
    return gguf_files.decode(quantized, model, folder), score(args, model, folder)


def remembered(folder: Path, measure: Callable[[Path], Any]) -> Any:
    file = folder.with_name(f"{folder.name}.json")
    if not file.exists():
        file.write_text(json.dumps(measure(folder)))
    return json.loads(file.read_text())


def measure_model(args: argparse.Namespace, model: Path, budgets: list[str]) -> list[Row]:
    work = args.work / model.name
    work.mkdir(parents=True, exist_ok=True)
    runs: list[tuple[str, str, list[str]]] = [(PLAIN, "", [])]
    runs += [(CALIBRATED, f"--bits {bits}", ["--calibrate", "--bits", bits]) for bits in budgets]
    rows = []
    for kind in PEERS:
        measured = remembered(work / kind, partial(peer, args, model, kind=kind))
        rows.append(Row(PEER, kind, *measured))
    for curve, name, flags in runs:
        folder = work / "".join(["nf4", *flags])
        measured = remembered(folder, partial(ours, args, model, flags=flags))
        rows.append(Row(curve, name, *measured))
    return rows


def print_table(rows: list[Row]) -> None:
    print("| Weights | Bits | KL divergence | Same top token | Perplexity |\n|---|---|---|---|---|")
    for curve, name, bits, scores in rows:
        figures = f"{scores['kl']:.3f} | {scores['same_top']:.1%} | {scores['perplexity']:.2f}"
        print(f"| {curve} {name} | {bits:.2f} | {figures} |")
    print(f"The float model's perplexity is {rows[0].scores['reference_perplexity']:.2f}.\n")


def draw_model(axes: Any, title: str, rows: list[Row]) -> None:
    for curve, (colour, marker) in STYLES.items():
        points = sorted((row.bits, row.scores["kl"]) for row in rows if row.curve == curve)
        axes.plot(*zip(*points, strict=True), marker=marker, color=colour, label=curve)
    for curve, name, bits, scores in rows:
        if curve == PEER:
            axes.annotate(name, (bits, scores["kl"]), (6, 3), textcoords="offset points", size=9)
    axes.set(title=title, xlabel="Bits for each linear weight", xlim=(4, 6.5), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)


def draw(models: dict[str, list[Row]], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bnb"})
    size = (4.5 * len(models), 4.2)
    figure, [panels] = plt.subplots(
        ncols=len(models), figsize=size, layout="constrained", squeeze=False
    )
    for axes, (title, rows) in zip(panels, models.items(), strict=True):
        draw_model(axes, title, rows)
    panels[0].set(ylabel="KL divergence, nats (lower is better)")
    panels[-1].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bnb", default="target/release/bnb")
    parser.add_argument(
        "--model",
        action="append",
        nargs="+",
        required=True,
        metavar=("FOLDER WINDOWS", "BITS"),
        help="a float model, how many windows to score, and each --bits to try; may be repeated",
    )
    for flag, meaning in {
        "--llama": "the folder with llama.cpp's programs",
        "--text": "the text to score",
        "--importance-text": "the text for llama.cpp's importance matrix",
        "--work": "a folder for the quantized models and their scores",
        "--chart": "the picture to write",
    }.items():
        parser.add_argument(flag, type=Path, required=True, help=meaning)
    args = parser.parse_args()
    models = {}
    for folder, windows, *budgets in args.model:
        args.windows = windows
        model = Path(folder)
        models[model.name] = measure_model(args, model, budgets)
        print_table(models[model.name])
    draw(models, args.chart)


if __name__ == "__main__":
    main()
