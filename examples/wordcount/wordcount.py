"""Count words: `map` counts one split of the text, and `reduce` adds up one partition."""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path


def lines_of_split(path: Path, index: int, count: int) -> Iterator[bytes]:
    """Yield the lines that start in this task's share of the file's bytes."""
    size = path.stat().st_size
    start, end = size * index // count, size * (index + 1) // count
    with path.open("rb") as text:
        if start > 0:
            text.seek(start - 1)
            text.readline()
        while text.tell() < end:
            yield text.readline()


def write_counts(path: Path, counts: Counter[bytes]) -> None:
    path.write_bytes(b"".join(b"%7d %s\n" % (n, word) for word, n in sorted(counts.items())))


def map_split() -> None:
    index, count = int(os.environ["BOBBIN_TASK_INDEX"]), int(os.environ["BOBBIN_TASK_COUNT"])
    partitions: list[Counter[bytes]] = [Counter() for _ in range(int(os.environ["BOBBIN_PARTITIONS"]))]
    for line in lines_of_split(Path("text"), index, count):
        for word in line.split():
            # hash() differs from process to process, and all tasks must agree.
            partitions[zlib.crc32(word) % len(partitions)][word] += 1
    for number, counts in enumerate(partitions):
        write_counts(Path(f"out/{number}.txt"), counts)


def reduce_partition() -> None:
    counts: Counter[bytes] = Counter()
    for path in Path("in/map").glob("*/*.txt"):
        for line in path.read_bytes().splitlines():
            n, word = line.split()
            counts[word] += int(n)
    write_counts(Path("out/counts.txt"), counts)


if __name__ == "__main__":
    {"map": map_split, "reduce": reduce_partition}[sys.argv[1]]()
