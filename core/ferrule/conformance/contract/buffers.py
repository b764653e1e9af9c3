"""Buffers hold bytes: any range of them, written in order."""

from __future__ import annotations

import numpy as np

from ferrule.conformance.case import Mismatch, expect, seeded
from ferrule.conformance.rig import read
from ferrule.conformance.target import Target
from ferrule.conformance.trial import compare
from ferrule.errors import OutOfMemoryError


def starts_as_zeros(target: Target) -> None:
    """Each is dirtied and dropped, so that the next may get its memory."""
    for nbytes in (1, 255, 4096, 4096, 4096, 1_000_003, 1_000_003):
        buffer = target.device().allocate(nbytes)
        expect(not read(buffer, 0, nbytes).any(), f"A new buffer of {nbytes} bytes is not zeros.")
        buffer.write(0, np.full(nbytes, 0xA5, np.uint8))
        read(buffer, 0, 1)
        del buffer


def unaligned_ranges(target: Target) -> None:
    """Neither the offset, the length nor the caller's array is aligned."""
    rng, size = seeded("ranges"), 1031
    buffer, expected = target.device().allocate(size), np.zeros(size, np.uint8)
    for offset, count in ((0, size), (1, 1), (3, 6), (256, 2), (254, 515), (size - 1, 1)):
        data = rng.integers(0, 256, count + 1, np.uint8)[1:]
        expected[offset : offset + count] = data
        buffer.write(offset, data)
        subject = f"After writing {count} bytes at {offset}"
        compare(f"{subject}, the buffer", read(buffer, 0, size), expected)
        around = np.full(count + 2, 0x5A, np.uint8)
        buffer.read(offset, around[1:-1])
        compare(f"{subject}, that range", around[1:-1], expected[offset : offset + count])
        expect(around[0] == around[-1] == 0x5A, "A read went outside the array that it was given.")


def overlapping_writes(target: Target) -> None:
    """They take effect in order, and each has its data copied by the time it returns."""
    rng, size = seeded("overlaps"), 4096
    buffer, expected = target.device().allocate(size), np.zeros(size, np.uint8)
    reused = np.empty(size, np.uint8)
    for _ in range(200):
        start, stop = sorted(map(int, rng.choice(size + 1, 2, replace=False)))
        expected[start:stop] = reused[: stop - start] = rng.integers(0, 256, stop - start)
        buffer.write(start, reused[: stop - start])
    reused[:] = 0
    compare("After 200 writes, the buffer", read(buffer, 0, size), expected)


def separate(target: Target) -> None:
    buffers = [target.device().allocate(257) for _ in range(40)]
    for index, buffer in enumerate(buffers):
        buffer.write(0, np.full(257, index, np.uint8))
    for index, buffer in enumerate(buffers):
        expect((read(buffer, 0, 257) == index).all(), "Two buffers share their bytes.")


def empty(target: Target) -> None:
    nothing = np.empty(0, np.uint8)
    for size in (0, 7):
        buffer = target.device().allocate(size)
        buffer.write(size, nothing)
        buffer.read(size, nothing)
        expect(not read(buffer, 0, size).any(), "Writing no bytes changed a buffer.")


def large(target: Target) -> None:
    """Larger than a staging buffer is likely to be."""
    data = np.arange((36 << 20) // 4, dtype=np.uint32).view(np.uint8)[:-1]
    buffer = target.device().allocate(len(data) + 5)
    buffer.write(5, data)
    expect(np.array_equal(read(buffer, 5, len(data)), data), "36 MiB did not come back as written.")


def out_of_memory(target: Target) -> None:
    data = np.arange(251, dtype=np.uint8)
    before = target.device().allocate(len(data))
    before.write(0, data)
    try:
        target.device().allocate(1 << 60)
    except OutOfMemoryError:
        after = target.device().allocate(len(data))
        after.write(0, data)
        for buffer in (before, after):
            compare("After a failed allocation, a buffer", read(buffer, 0, len(data)), data)
    else:
        raise Mismatch("Allocating 2^60 bytes did not raise OutOfMemoryError.")


CHECKS = (
    starts_as_zeros,
    unaligned_ranges,
    overlapping_writes,
    separate,
    empty,
    large,
    out_of_memory,
)
