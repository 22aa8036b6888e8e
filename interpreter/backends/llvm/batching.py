"""Running several samples at once, so that a matrix of weights is read once for them all.

Every tensor of the arena becomes a stack of samples, at that many times its offset. Tensors that
lay apart stay apart, and those that shared an address still do.
"""

from collections.abc import Sequence

from microtwin.interpreter.backends.llvm.descriptors import Bound
from microtwin.interpreter.backends.llvm.workspace import address_of, aligned_bytes
from microtwin.schema import Array
from microtwin.static_alloc import align

_MOST_SAMPLES = 64
_FEWEST_SAMPLES = 4
_MOST_ARENA_BYTES = 512 << 10
"""For all samples, so that they stay in the second-level cache."""
_LEAST_SHARE = 0.02
"""Of the multiply-adds. They take ten times as long as the others, one sample at a time."""


def samples_at_once(steps: Sequence[Bound], arena: Array, count: int) -> int:
    """Return how many samples to run at once in batches of `count`, or 1 if more do not pay."""
    work = [(step.for_samples is not None, step.multiply_adds) for step, _ in steps]
    shared = sum(count for is_shared, count in work if is_shared)
    most = min(_MOST_ARENA_BYTES // max(arena.nbytes, 1), _MOST_SAMPLES, count) & -_FEWEST_SAMPLES
    turns = -(-count // max(most, 1))
    samples = min(align(-(-count // turns), _FEWEST_SAMPLES), most)
    return samples if samples and shared > _LEAST_SHARE * sum(count for _, count in work) else 1


class StackedArena:
    def __init__(self, arena: Array, samples: int) -> None:
        self.samples, self._start, self._size = samples, address_of(arena), arena.nbytes
        self._memory = aligned_bytes(samples * arena.nbytes)

    def stack_of(self, tensor: Array) -> Array | None:
        """Return the tensor's stack as [samples, bytes], or None for a constant."""
        offset = address_of(tensor) - self._start
        if not 0 <= offset < self._size:
            return None
        return self._memory[offset * self.samples :][: tensor.nbytes * self.samples].reshape(
            self.samples, -1
        )

    def bind(self, steps: Sequence[Bound]) -> list[Bound]:
        """Return the steps on the stacks. One that cannot take all samples is repeated for each."""
        bound: list[Bound] = []
        for step, operands in steps:
            pairs = [(operand, self.stack_of(operand)) for operand in operands]
            if step.for_samples and (whole := step.for_samples(self.samples)):
                bound.append((whole, [x if stack is None else stack for x, stack in pairs]))
                continue
            for sample in range(self.samples):
                bound.append((step, [x if stack is None else stack[sample] for x, stack in pairs]))
        return bound
