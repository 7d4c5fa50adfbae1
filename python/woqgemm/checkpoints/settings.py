"""Typed access to the values of a config."""

from typing import Any


class Settings:
    """A config's keys, in any letter case and with their types checked."""

    def __init__(self, where: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{where} is {values!r}; it must be a JSON object")
        self.where = where
        self.values = {key.strip().lower(): value for key, value in values.items()}

    def has(self, *keys: str) -> bool:
        return any(self.values.get(key) is not None for key in keys)

    def integer(self, *keys: str, default: int | None = None) -> int:
        """The value of the first of `keys` that is set; so too below."""
        return int(self._first(keys, (int,), "an integer", default))

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._first(keys, (int, float), "a number", default))

    def flag(self, *keys: str, default: bool) -> bool:
        return bool(self._first(keys, (bool,), "true or false", default))

    def word(self, *keys: str, default: str | None = None) -> str:
        return str(self._first(keys, (str,), "a string", default)).strip().lower()

    def section(self, key: str) -> "Settings":
        return Settings(f"{self.where}.{key}", self.values.get(key))

    def refuse_other_than(self, harmless: dict[str, tuple[object, ...]]) -> None:
        """For keys that would change the model in a way that cannot be followed."""
        for key, allowed in harmless.items():
            value = self.values.get(key)
            if (self.word(key) if isinstance(value, str) else value) not in (None, *allowed):
                raise ValueError(f"{key} in {self.where} is {value!r:.80}, which is not supported")

    def _first(
        self, keys: tuple[str, ...], types: tuple[type, ...], wanted: str, default: object
    ) -> Any:
        for key in keys:
            if (value := self.values.get(key)) is not None:
                if type(value) not in types:
                    raise ValueError(f"{key} in {self.where} is {value!r}; it must be {wanted}")
                if isinstance(value, int) and value.bit_length() > 63:
                    raise ValueError(f"{key} in {self.where} is {value}, which is too large")
                return value
        if default is None:
            raise ValueError(f"{self.where} has no {keys[0]}")
        return default
