"""Compare how fast some checkpoints of one model decode.

A shared machine changes its speed from second to second. So each checkpoint gets a server, the
servers take turns at short answers, and each turn is compared with the first server's.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

TOKENS = 24


def start(stack: ExitStack, bnb: str, model: str) -> http.client.HTTPConnection:
    command = [bnb, "serve", model, "--port", "0", "--speculate", "0", "--json"]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(server.terminate)
    assert server.stdout
    url = json.loads(server.stdout.readline())["url"]
    return http.client.HTTPConnection(urlsplit(url).netloc)


def tokens_per_second(connection: http.client.HTTPConnection, model: str) -> float:
    request = {"model": model, "prompt": "1, 2, 3, 4,", "max_tokens": TOKENS, "temperature": 0}
    begin = time.perf_counter()
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(request), headers)
    tokens = json.load(connection.getresponse())["usage"]["completion_tokens"]
    return float(tokens / (time.perf_counter() - begin))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bnb", default="target/release/bnb")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("models", nargs="+", metavar="FOLDER")
    args = parser.parse_args()
    with ExitStack() as stack:
        servers = [(start(stack, args.bnb, model), model) for model in args.models]
        turns = [[tokens_per_second(*server) for server in servers] for _ in range(args.turns)]
    for index, model in enumerate(args.models):
        speed = statistics.median(turn[index] for turn in turns)
        ratio = statistics.median(turn[index] / turn[0] for turn in turns)
        print(f"{model}: {speed:.1f} tokens/s, {ratio:.3f} of the first")


if __name__ == "__main__":
    main()
