"""The card's memory by the driver's own count, with neither torch nor aotload."""

import ctypes
import select
import sys

from child import call_one_of

PIECE = 1 << 30
MEMORY_CLOCK_KHZ, MEMORY_BUS_BITS = 36, 37


class Card:
    """The first one. Its primary context stays current on this thread."""

    def __init__(self) -> None:
        self.library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def attribute(self, which: int) -> int:
        value = ctypes.c_int()
        self.call("cuDeviceGetAttribute", ctypes.byref(value), which, 0)
        return value.value


def bandwidth() -> int:
    """The memory's nominal bytes a second. It makes two transfers in each cycle."""
    card = Card()
    return 2 * 1000 * card.attribute(MEMORY_CLOCK_KHZ) * card.attribute(MEMORY_BUS_BITS) // 8


def hold(left: int) -> None:
    """Takes all but `left` bytes. Answers each line with others' peak since the line before."""
    card = Card()
    while (surplus := card.free_bytes() - left) > 0:
        size = ctypes.c_size_t(min(surplus, PIECE))
        card.call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size)
    idle = least = card.free_bytes()
    while True:
        least = min(least, card.free_bytes())
        if select.select([sys.stdin], [], [], 0.005)[0]:
            if not sys.stdin.readline():
                return
            print(idle - least, flush=True)
            least = idle


if __name__ == "__main__":
    call_one_of(bandwidth, hold)
