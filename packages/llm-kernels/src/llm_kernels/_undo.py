"""Takes back what a backend registered before its load failed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.library import Library

from kernels_common import ALL_OPS
from kernels_common._tiers import KERNELS, in_dispatcher

# Types of device with kernels that a compiled library cannot take back. _dispatch.py covers them.
LEFT_BEHIND: set[str] = set()


@contextmanager
def undone_on_failure(device_type: str) -> Iterator[None]:
    libraries, impl = set(), Library.impl

    def noting(library: Library, *args: Any, **kwargs: Any) -> Any:
        if library.ns == "llm_kernels":
            libraries.add(library)
        return impl(library, *args, **kwargs)  # type: ignore[no-untyped-call]

    Library.impl = noting  # type: ignore[assignment]
    try:
        yield
    except BaseException:
        for library in libraries:
            library._destroy()
        for key in [key for key in KERNELS if key[0] == device_type]:
            del KERNELS[key]
        with suppress(RuntimeError):  # torch may not know the device, as its plugin failed
            if any(in_dispatcher(op.overload, device_type) for op in ALL_OPS.values()):
                LEFT_BEHIND.add(device_type)
        raise
    finally:
        Library.impl = impl  # type: ignore[method-assign]
