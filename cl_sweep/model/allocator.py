"""glibc's allocator, for a run on a CPU."""

import ctypes

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MAX_HEAP_BLOCK_BYTES = 32 * 2**20  # the most that it accepts


def reuse_freed_memory() -> None:
    """Gives back what loading the model left over, but keeps what is freed from now on.

    By default, each step's activations go back to the system, and the next step pays a page fault for every 4 kB.
    """
    library = ctypes.CDLL(None)
    if hasattr(library, "malloc_trim"):
        library.malloc_trim(0)
        library.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        library.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
