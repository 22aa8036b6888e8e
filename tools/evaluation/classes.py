"""A model's classes, and which of them a text means."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from microtwin.schema import Array, InputError, Location
from microtwin.tools.inputs.delimited import is_number, parse_numbers

TruthAs = Literal["auto", "numbers", "names"]

BOOLEANS = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True, slots=True)
class Classes:
    count: int
    names: Sequence[str] | None = None
    truth_as: TruthAs = "auto"
    """What a true class such as 3 is, where the names are numbers too."""

    def find(self, text: str) -> int | None:
        """A class given by name, or else by number."""
        return next(iter(self._named(text)), self._numbered(text))

    def indices(self, texts: Sequence[str], where: Location) -> Array:
        """Either all numbers among them are names, or none is."""
        named = {text: self._named(text) for text in dict.fromkeys(texts)}
        numbers = {text: self._numbered(text) for text in named if is_number(text)}
        as_names = self.truth_as != "numbers" and all(named[text] for text in numbers)
        as_numbers = self.truth_as != "names" and None not in numbers.values()
        if as_names and as_numbers and (odd := [t for t in numbers if named[t] != [numbers[t]]]):
            message = f"has the class {odd[0]!r}, which is one class's number and another's name"
            raise InputError(message, where, "Pass --truth-as numbers or --truth-as names")
        found = {}
        for text, places in named.items():
            is_name = as_names or self.truth_as == "names" if text in numbers else bool(places)
            found[text] = next(iter(places), None) if is_name else self._numbered(text)
            if is_name and len(places) > 1:
                raise InputError(f"has the class {text!r}, which names the classes {places}", where)
            if found[text] is None:
                message = f"has the class {text!r}, but the model's are {self.describe()}"
                raise InputError(message, where, self._advice(text))
        return np.array([found[text] for text in texts], np.int32)

    def describe(self) -> str:
        return f"0 to {self.count - 1}" + (" or a name of --labels" if self.names else "")

    def _advice(self, text: str) -> str | None:
        number = _key(text)
        if number == self.count > 2:
            return f"If they count from 1, name them 1 to {self.count} in a file for --labels"
        if isinstance(number, float) and (number % 1 or self.count == 2):
            return "If they are values to predict, pass --metric mae or --metric rmse"
        return None if self.names else "If classes go by name, list them in a file for --labels"

    def _named(self, text: str) -> list[int]:
        names = list(enumerate(self.names or ()))
        key = _key(text)
        return [i for i, name in names if name == text] or [i for i, n in names if _key(n) == key]

    def _numbered(self, text: str) -> int | None:
        key = _key(text)
        number = key if isinstance(key, float) else BOOLEANS.get(key, -1)
        return int(number) if 0 <= number < self.count and number % 1 == 0 else None


@lru_cache(maxsize=1 << 12)
def _key(text: str) -> str | float:
    """Equal for 3 and 3.0, and for spellings that differ in case or in how accents are stored."""
    if is_number(text):
        return float(parse_numbers([text])[0])
    return unicodedata.normalize("NFKC", text).casefold()
