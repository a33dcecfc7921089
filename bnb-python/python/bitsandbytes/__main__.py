"""`python -m bitsandbytes`: says what is installed and which devices it can use."""

from pathlib import Path

import torch

from . import __version__, _install, _native


def main() -> None:
    print(f"bitsandbytes {__version__} (bnb-rs, an independent implementation)")
    print(f"PyTorch {torch.__version__}")
    for name, devices in _native.backends():
        print(f"{name}: {devices}")
    if traces := _install.traces_of_the_original(Path(__file__).parent):
        print("Parts of the original bitsandbytes are installed too:", *traces, sep="\n  ")
        print("Run `pip uninstall bitsandbytes` until none is left, delete any of these files that")
        print("remain, then install one of the two.")
        raise SystemExit(1)


if __name__ == "__main__":
    main()
