"""What else is installed beside the package."""

import warnings
from importlib import metadata
from pathlib import Path


def load_backends() -> None:
    """Calls the entry points of `bitsandbytes.backends`, which register kernels for `torch.ops`."""
    for entry in metadata.entry_points(group="bitsandbytes.backends"):
        try:
            entry.load()()
        except Exception as error:
            # One may need the original's internals, and that should not stop our own devices.
            warnings.warn(f"the backend {entry.name} did not load: {error!r}", stacklevel=2)


def traces_of_the_original(package: Path) -> list[str]:
    """Its metadata on the import path, and its libraries in the folder `package`."""
    versions = [found.version for found in metadata.distributions(name="bitsandbytes")]
    return [
        *(f"package metadata for version {v}" for v in versions if "+rs." not in v),
        *(str(library) for library in sorted(package.glob("libbitsandbytes*"))),
    ]
