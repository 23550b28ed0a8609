"""A parser under test: valid inputs to damage, and a function that checks what it makes of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    run: Callable
    # Each is a list of arguments, whose types are kept.
    seeds: Sequence[list]
    # Words of the language, to put in the place of others.
    words: Sequence[str]
    # What it may raise besides a WakelineError.
    refusals: tuple[type[Exception], ...]


def target(seeds, words=(), refusals=()):
    def make(check):
        listed = [seed if isinstance(seed, list) else [seed] for seed in seeds]
        return Target(lambda case: check(*case), listed, tuple(words), refusals)

    return make
