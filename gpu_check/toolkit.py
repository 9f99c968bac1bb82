"""Links into one folder what a CUDA toolkit that was installed with pip lacks for llama.cpp.

That is cuBLAS, which comes with PyTorch, and the driver's library. The build looks there last.
It runs in the machine's own Python, with no package of ours: toolkit.py FOLDER CUDA_MAJOR
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def links(major: str) -> Iterator[tuple[str, Path]]:
    for packages in map(Path, sys.path):
        for library in packages.glob(f"nvidia/*/lib/libcublas*.so.{major}"):
            yield f"lib/{library.name}", library
            yield f"lib/{library.stem}", library
            for header in library.parents[1].glob("include/cublas*.h"):
                yield f"include/{header.name}", header
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        if "/libcuda.so" in mapping:
            yield "lib/libcuda.so", Path(mapping.split(maxsplit=5)[5])


if __name__ == "__main__":
    for name, target in dict(links(sys.argv[2])).items():
        link = Path(sys.argv[1], name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target.absolute())
