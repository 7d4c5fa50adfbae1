"""The caches of finished requests, from which a later one reads only what is new."""

import copy

from woqgemm.serving import caches
from woqgemm.serving.reader import Reader


def common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class Prefixes:
    """Keeps the last `capacity` readers."""

    def __init__(self, capacity: int, steady_length: float) -> None:
        self.capacity, self._steady_length = capacity, steady_length
        self._kept: dict[Reader, int] = {}  # with the length that its own next turn will share

    def keep(self, reader: Reader, history: int) -> None:
        if history <= self._steady_length < reader.length:
            return  # its keys were turned by two sets of angles
        self._kept[reader] = history
        if len(self._kept) > self.capacity:
            del self._kept[next(iter(self._kept))]

    def resume(self, reader: Reader) -> None:
        """Gives a new reader the longest start of its tokens that is kept."""
        usable = {old: self._usable(old, reader.tokens) for old in reversed(self._kept)}
        old = max(usable, key=usable.__getitem__, default=None)
        if old is None or not (length := usable[old]):
            return
        if length >= self._kept[old]:
            del self._kept[old]
            cache = old.cache
        else:  # another conversation with the same opening
            cache = copy.deepcopy(old.cache)
        if length < old.length and caches.holds_all(cache, old.length):
            cache.crop(length - old.length)
        elif length < old.length and old.checkpoint is not None:
            old.checkpoint.restore(cache, old.length)
        reader.cache, reader.length = cache, length

    def _usable(self, old: Reader, tokens: list[int]) -> int:
        length = min(common_length(old.tokens, tokens), old.length, len(tokens) - 1)
        if length < old.length and not caches.holds_all(old.cache, old.length):
            point = old.checkpoint
            length = point.length if point is not None and point.length <= length else 0
        if max(old.length, len(tokens)) > self._steady_length >= length:
            return 0
        # Copying a long cache is not worth its first few tokens.
        return length if length >= self._kept[old] or 32 * length >= old.length else 0
