"""Random sizes and options, from which each case makes a sample."""

import math
import random

LONGEST = 4100


class Draw(random.Random):
    """`elements` bounds the size of a problem, so that one generator serves both the emulator and a GPU."""

    def __init__(self, seed, *, elements):
        super().__init__(seed)
        self.elements = elements

    def chance(self, probability=0.5):
        return self.random() < probability

    def size(self, least=1, most=LONGEST):
        """Kernels choose their path by alignment and end in partial tiles, so it is often on or beside a boundary."""
        size = round(least * (most / least) ** math.sqrt(self.random()))
        step = self.choice([1, 8, 8, 64])
        if size > step:
            size += self.choice([0, 0, 0, 0, -1, 1]) - size % step
        return min(max(size, least), most)

    def sizes(self, count, *, most=LONGEST, elements=None):
        """Their product is within `elements`, and any of them may be the long one."""
        sizes = []
        for _ in range(count):
            room = int(elements or self.elements) // math.prod(sizes)
            sizes.append(1 if self.chance(0.1) else self.size(1, max(min(most, room), 1)))
        return self.sample(sizes, count)

    def shape(self, least_rank=0, most_rank=4, **limits):
        return tuple(self.sizes(self.randint(least_rank, most_rank), **limits))

    def product_sizes(self, count=3, most=1100):
        """For a matrix product, which does many multiplications for each element."""
        return self.sizes(count, most=most, elements=32 * self.elements)

    def split(self, count):
        """The leading dimensions of about `count` rows."""
        if count == 1 and self.chance():
            return ()
        return (count,) if count < 4 or self.chance() else (first := self.randint(1, 3), count // first)

    def broadcastable(self, shape):
        return tuple(1 if self.chance(0.3) else size for size in shape[self.choice([0, self.randint(0, len(shape))]) :])

    def spans(self, count, total):
        """Lengths that add up to `total`. Some may be 0."""
        cuts = [0, *sorted(self.randint(0, total) for _ in range(count - 1)), total]
        return [cuts[i + 1] - cuts[i] for i in range(count)]

    def some(self, **options):
        return {name: value for name, value in options.items() if self.chance(0.4)}


def activations_for(count):
    """Among many sums, one lies within rounding of ReLU's kink, and its gradient is then a matter of luck."""
    return ["gelu", "gelu_tanh", "relu2", "silu", *["relu"] * (count < 4096)]
