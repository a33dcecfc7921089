"""Have lm_eval score how often models predict the last word of a sentence, as LAMBADA does.

The sentences come from a WikiText file, and `bnb serve` runs each model. Needs lm_eval[api].
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import lm_eval

# At least eight tokens of WikiText's, and then a word.
SENTENCE = re.compile(r"(?P<context>(?:\S+ ){7,}\S+)(?P<word> [A-Za-z]+)")


def write_documents(text: str, file: Path) -> None:
    lines = [line for line in text.splitlines() if line.rstrip().endswith(" .")]
    sentences = (sentence.strip() for line in lines for sentence in line.split(" . "))
    matches = filter(None, map(SENTENCE.fullmatch, sentences))
    file.write_text("\n".join(json.dumps(match.groupdict()) for match in matches))


def describe_task(file: Path) -> Any:
    return {
        "task": "last_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(file.parent)},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "word",
        "metric_list": [
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
        ],
    }


def evaluate(bnb: str, model: str, file: Path) -> str:
    command = [bnb, "serve", model, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"]
            arguments = {"model": model, "base_url": f"{url}/completions"}
            found = lm_eval.simple_evaluate(
                "local-completions",
                arguments,
                [describe_task(file)],
                batch_size=8,
                bootstrap_iters=100,
            )
        finally:
            server.terminate()
    results = found["results"]["last_word"]
    accuracy = f"{results['acc,none']:.1%} ± {results['acc_stderr,none']:.1%}"
    count = len(found["samples"]["last_word"])
    return f"{accuracy} of {count}, perplexity {results['perplexity,none']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bnb", default="target/release/bnb")
    parser.add_argument("--text", type=Path, required=True, help="a split of WikiText")
    parser.add_argument("models", nargs="+", metavar="FOLDER")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "sentences.jsonl"
        write_documents(args.text.read_text(encoding="utf-8"), file)
        for model in args.models:
            print(f"{model}: {evaluate(args.bnb, model, file)}", flush=True)


if __name__ == "__main__":
    main()
