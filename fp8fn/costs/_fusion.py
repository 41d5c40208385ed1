"""From operations to the kernels that a compiler makes of them, by four rules.

1. An operation whose result is never used does not run.
2. A pointwise result is not stored, but computed again by each kernel that reads it. The exceptions
   are one that an opaque kernel or the caller needs, and one with several readers that would each
   read twice its size to compute it.
3. Neighbouring kernels that touch the same bytes become one, unless the later one waits for an
   opaque kernel or for a reduction over more than a row.
4. A result that only its own kernel reads is not written.
"""

from collections import Counter
from collections.abc import Iterable

from fp8fn.costs._operations import FUSIBLE, Access, Buffer, Kind, Operation

_NEIGHBOURS = 6  # far enough to pass a layer's backward, and too near to undo a recomputation


def fuse(operations: list[Operation], results: set[Buffer]) -> list[Operation]:
    """The kernels in order. `results` are the buffers that the caller gets."""
    operations = _without_dead(operations, results)
    readers = Counter(b for op in operations for b in {read.buffer for read in op.reads})
    stored = results | {
        access.buffer
        for op in operations
        for access in (*op.reads, *op.writes)
        if op.kind not in FUSIBLE or access.buffer.is_input
    }
    stored |= {w.buffer for op in operations for w in op.writes if w.nbytes < w.buffer.nbytes}

    schedule = _Schedule()
    sources: dict[Buffer, list[Access]] = {}  # what each result that is not stored comes from
    for op in operations:
        if op.kind not in FUSIBLE:
            schedule.append(op)
            continue
        reads = list(dict.fromkeys(a for read in op.reads for a in _inlined(read, sources)))
        writes = []
        for write in op.writes:
            expensive = readers[write.buffer] > 1 and total(reads) >= 2 * write.nbytes
            if op.kind is Kind.POINTWISE and write.buffer not in stored and not expensive:
                sources[write.buffer] = reads
            else:
                sources.pop(write.buffer, None)
                writes.append(write)
        if writes:
            schedule.merge(Operation(op.name, op.kind, reads, writes))

    read_back = results | {read.buffer for kernel in schedule.kernels for read in kernel.reads}
    for kernel in schedule.generated():
        kernel.writes = [w for w in kernel.writes if w.buffer in read_back or w.buffer.is_input]
    return schedule.kernels


def total(accesses: Iterable[Access]) -> float:
    """The bytes of some accesses by one kernel, which touches no byte twice."""
    return sum(_by_buffer(accesses).values())


def _by_buffer(accesses: Iterable[Access]) -> dict[Buffer, float]:
    sums: dict[Buffer, float] = {}
    for buffer, _, nbytes in set(accesses):
        sums[buffer] = min(sums.get(buffer, 0) + nbytes, buffer.nbytes)
    return sums


def _without_dead(operations: list[Operation], results: set[Buffer]) -> list[Operation]:
    needed, live = set(results), []
    for op in reversed(operations):
        if any(w.nbytes and (w.buffer in needed or w.buffer.is_input) for w in op.writes):
            needed.update(read.buffer for read in op.reads)
            live.append(op)
    return live[::-1]


def _inlined(read: Access, sources: dict[Buffer, list[Access]]) -> list[Access]:
    """The stored bytes behind a read. A part of a result takes the same part of its sources."""
    if read.buffer not in sources:
        return [read]
    if read.nbytes >= read.buffer.nbytes:
        return sources[read.buffer]
    share = read.nbytes / read.buffer.nbytes
    return [Access(b, (part, read.part), n * share) for b, part, n in sources[read.buffer]]


class _Schedule:
    def __init__(self) -> None:
        self.kernels: list[Operation] = []
        self._generated: list[int] = []
        self._ready: dict[Buffer, int] = {}  # the first kernel that may read each buffer

    def generated(self) -> list[Operation]:
        return [self.kernels[index] for index in self._generated]

    def append(self, op: Operation) -> None:
        self.kernels.append(op)
        self._written(op, len(self.kernels) - 1)

    def merge(self, op: Operation) -> None:
        """Add `op` to the neighbour with which it shares most bytes, or else as a new kernel."""
        earliest = max((self._ready.get(a.buffer, 0) for a in (*op.reads, *op.writes)), default=0)
        mine = _by_buffer(op.reads)
        # Sharing a scale or a bias is no reason: loops of other shapes cannot be joined.
        best, most = None, max([*mine.values(), *(w.nbytes for w in op.writes)]) / 8
        for index in self._generated[-_NEIGHBOURS:]:
            if index >= earliest:
                theirs = _by_buffer([*self.kernels[index].reads, *self.kernels[index].writes])
                shared = sum(min(n, theirs.get(buffer, 0)) for buffer, n in mine.items())
                best, most = (index, shared) if shared >= most else (best, most)
        if best is None:
            self._generated.append(len(self.kernels))
            self.append(op)
            return
        kernel = self.kernels[best]
        made = {write.buffer for write in kernel.writes}
        kernel.reads += [read for read in op.reads if read.buffer not in made]
        kernel.writes += op.writes
        self._written(op, best)

    def _written(self, op: Operation, index: int) -> None:
        at_once = op.kind in (Kind.POINTWISE, Kind.ROW_REDUCTION)
        self._ready.update({write.buffer: index + (not at_once) for write in op.writes})
