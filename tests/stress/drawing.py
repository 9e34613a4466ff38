"""The random choices of one differential case."""

import random

import torch

from tests.stress.guards import ALIGNED, UNALIGNED, Guards

KERNELS, PORTABLE = ("hopper", "portable"), ("portable",)


class Draw:
    """Cases come in families. What a back end compiles into its kernels is drawn once for a family, so that thousands
    of cases need few compilations. Everything else is drawn for each case."""

    def __init__(self, seed, backend, device, family, case):
        self.backend, self.device, self.guards, self.drawn = backend, device, Guards(), {}
        self.interpreted = backend == "portable" and device.type == "cpu"
        self._seed, self._family = f"{seed} {backend}", family
        self.random = random.Random(f"{self._seed} {family} {case}")
        torch.manual_seed(self.random.getrandbits(63))

    def note(self, name, value):
        self.drawn[name] = value
        return value

    def pick(self, name, choices, compiled_by=()):
        """Consecutive families take turns at the choices that are `compiled_by` their back end."""
        if self.backend not in compiled_by or self.interpreted:
            return self.note(name, self.random.choice(choices))
        turn, place = divmod(self._family, len(choices))
        return self.note(name, random.Random(f"{self._seed} {name} {turn}").sample(choices, len(choices))[place])

    def flag(self, name, compiled_by=()):
        return self.pick(name, (False, True), compiled_by)

    def length(self, name, longest, least=1):
        """Short, anything, or at the edge of a tile."""
        edge = 16 * 2 ** self.random.randrange(4) * self.random.randint(1, 4) + self.random.randint(-1, 1)
        found = self.random.choice([self.random.randint(0, 20), self.random.randint(0, longest), edge])
        return self.note(name, max(least, min(found, longest)))

    def lengths(self, name, count, longest):
        """Some may be 0, but not all."""
        found = [
            self.length(name, longest, least=int(n == 0)) * (n == 0 or self.random.random() < 0.8) for n in range(count)
        ]
        return self.note(name, self.random.sample(found, count))

    def floats(self, name="dtype", fp32=True):
        halves = (
            (torch.float16,) if self.interpreted else (torch.float16, torch.bfloat16)
        )  # The interpreter lacks bf16.
        return self.pick(name, halves + (torch.float32,) * fp32, KERNELS)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    def flags(self, *shape, share=0.7):
        return (torch.rand(shape) < share).to(self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def lay_out(self, name, values, written=False, unaligned=UNALIGNED):
        """A guarded copy with random strides."""
        layout = self.pick(f"{name} layout", (None,) * 4 + unaligned, PORTABLE) or self.pick(f"{name} layout", ALIGNED)
        return self.guards.place(name, values, layout, written)
