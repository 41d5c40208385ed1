"""Which records share a sequence, so that little of it is padding."""

import bisect
from collections.abc import Iterator


def pack(lengths: list[int], capacity: int) -> list[list[int]]:
    """Rows of indices, by the better of two heuristics. Either may need 2% more than the other.

    >>> pack([3, 4, 3, 4, 3, 3], 10)
    [[1, 0, 2], [3, 4, 5]]
    """
    return min(_best_fit_decreasing(lengths, capacity), [*_subset_sum(lengths, capacity)], key=len)


def _best_fit_decreasing(lengths: list[int], capacity: int) -> list[list[int]]:
    """Each record, the longest first, goes into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # sorted, each with its row
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        place = bisect.bisect_left(rooms, (lengths[index], 0))
        room, row = rooms.pop(place) if place < len(rooms) else (capacity, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        bisect.insort(rooms, (room - lengths[index], row))
    return rows


def _subset_sum(lengths: list[int], capacity: int) -> Iterator[list[int]]:
    """Each row has the longest record left, and those that fill it best."""
    waiting: dict[int, list[int]] = {}
    for index in reversed(range(len(lengths))):
        waiting.setdefault(lengths[index], []).append(index)
    sizes = sorted(waiting)

    def take(size: int) -> int:
        if len(waiting[size]) == 1:
            del sizes[bisect.bisect_left(sizes, size)]
        return waiting[size].pop()

    while sizes:
        room = capacity - sizes[-1]
        row = [take(sizes[-1])]
        # Bit n of `reached` says that some of the records tried so far have n tokens.
        tried, reached, mask = [], 1, (2 << room) - 1
        for size in reversed(sizes[: bisect.bisect_right(sizes, room)]):
            for _ in range(min(len(waiting[size]), room // size)):
                tried.append((size, reached))
                reached |= (reached << size) & mask
            if reached >> room:
                break
        total = reached.bit_length() - 1
        for size, before in reversed(tried):
            if not before >> total & 1:
                row.append(take(size))
                total -= size
        yield row
