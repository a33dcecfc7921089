"""`python -m bitsandbytes`: says what is installed and which devices it can use."""

import torch

from . import __version__, _native


def main() -> None:
    print(f"bitsandbytes {__version__} (bnb-rs, an independent implementation)")
    print(f"PyTorch {torch.__version__}")
    for name, devices in _native.backends():
        print(f"{name}: {devices}")


if __name__ == "__main__":
    main()
