"""The two sources of drafts: the text so far, and a small model."""

import statistics
import time
from collections import deque
from typing import Protocol

from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.engine import shared_prefix

_INDEXED_LENGTHS = (8, 4, 2)
# The chance that a match of at least this length goes on, until the text has shown otherwise.
_FIRST_CHANCES = {12: 0.9, 8: 0.8, 6: 0.7, 4: 0.55, 3: 0.4, 2: 0.25}
_LONGEST_MATCH = max(_FIRST_CHANCES)
_FIRST_MODEL_CHANCE = 0.7


class Chance:
    """How often a kind of guess has been right of late."""

    _BELIEF_WEIGHT = 4
    _MEMORY = 0.97

    def __init__(self, belief: float) -> None:
        self._belief = belief
        self._hits = self._tries = 0.0

    @property
    def value(self) -> float:
        return (self._hits + self._BELIEF_WEIGHT * self._belief) / (self._tries + self._BELIEF_WEIGHT)

    def add(self, was_right: bool) -> None:
        self._hits = self._MEMORY * self._hits + was_right
        self._tries = self._MEMORY * self._tries + 1


class Source(Protocol):
    """`tokens` is always the prompt and the answer so far."""

    kind: Drafter
    passes: int
    """Of a model, since `start`; and likewise the tokens that they computed."""
    positions: int

    @property
    def step_s(self) -> float:
        """What one drafted token costs; zero until that is known."""

    def start(self, prompt: list[int], reuse_cache: bool) -> None: ...

    def chances(self, tokens: list[int], most: int) -> list[float]:
        """For each token that it could draft, the chance that it is right if the earlier ones are."""

    def draft(self, tokens: list[int], count: int) -> list[int]: ...

    def learn(self, kept: list[int]) -> None:
        """Take note of the tokens that the pass gave."""


class NgramSource:
    """Guesses that the latest tokens go on as they did the last time that they occurred."""

    kind: Drafter = "ngram"
    passes = positions = 0
    step_s = 0.0

    def __init__(self, shortest_match: int = 2) -> None:
        self._shortest_match = shortest_match
        self.start([], False)

    def start(self, prompt: list[int], reuse_cache: bool) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = self._match = 0
        self._guess: list[int] = []
        self._chances = {length: Chance(belief) for length, belief in _FIRST_CHANCES.items()}
        self._index(prompt)

    def chances(self, tokens: list[int], most: int) -> list[float]:
        self._index(tokens)
        end, self._match = self._longest_match(tokens)
        self._guess = []
        if self._match < self._shortest_match:
            return []
        # A match near the end is a loop, which goes on past it. One token more is free to learn from.
        period = len(tokens) - end
        self._guess = [tokens[end + place % period] for place in range(most + 1)]
        return [self._chance(self._match + place).value for place in range(most)]

    def draft(self, tokens: list[int], count: int) -> list[int]:
        return self._guess[:count]

    def learn(self, kept: list[int]) -> None:
        """A guess that was not worth verifying still shows whether its first token was right."""
        for place, (guessed, token) in enumerate(zip(self._guess, kept, strict=False)):
            self._chance(self._match + place).add(guessed == token)

    def _chance(self, match: int) -> Chance:
        return next(chance for length, chance in self._chances.items() if match >= length)

    def _index(self, tokens: list[int]) -> None:
        """Every n-gram that has a token after it."""
        for end in range(self._indexed, len(tokens)):
            for length in _INDEXED_LENGTHS:
                if end >= length:
                    self._ends[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)

    def _longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """Where an earlier copy of the last tokens ends, and its length."""
        found = (self._ends.get(tuple(tokens[-length:])) for length in _INDEXED_LENGTHS)
        end = next(filter(None, found), 0)
        earlier = tokens[max(0, end - _LONGEST_MATCH) : end]
        return end, shared_prefix(earlier[::-1], tokens[-_LONGEST_MATCH:][::-1])


class SmallModel(Protocol):
    context: int
    chunk: int
    vocabulary: int

    def keep_prefix(self, length: int) -> int:
        """Cut its cache back, and say how much is left."""

    def next_token(self, tokens: list[int]) -> int:
        """Add at most `chunk` tokens to the cache, and give the likeliest to follow."""


class ModelSource:
    """Takes a small model's greedy steps. It reads the tokens that it missed only when it next drafts."""

    kind: Drafter = "model"

    def __init__(self, model: SmallModel, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._cached: list[int] = []
        self._agreed = 0
        """The cached tokens that are known to be the text's."""
        self._step_times: deque[float] = deque(maxlen=15)
        self._guess: list[int] = []
        self._chance = Chance(_FIRST_MODEL_CHANCE)
        self.passes = self.positions = 0

    @property
    def step_s(self) -> float:
        return statistics.median(self._step_times) if self._step_times else 0.0

    def start(self, prompt: list[int], reuse_cache: bool) -> None:
        self._chance, self._agreed = Chance(_FIRST_MODEL_CHANCE), 0
        if not reuse_cache:
            self._cached = []
        if len(prompt) < self._model.context:
            self._catch_up(prompt)
        self.passes = self.positions = 0

    def chances(self, tokens: list[int], most: int) -> list[float]:
        self._guess = []
        return [self._chance.value] * min(most, self._model.context - len(tokens))

    def draft(self, tokens: list[int], count: int) -> list[int]:
        guess = [self._catch_up(tokens)]
        while len(guess) < count:
            guess.append(self._forward(guess[-1:]))
        # The two vocabularies may be padded to different sizes.
        self._guess = [token if token < self._vocabulary else 0 for token in guess]
        return self._guess

    def learn(self, kept: list[int]) -> None:
        for guessed, token in zip(self._guess, kept, strict=False):
            self._chance.add(guessed == token)

    def _catch_up(self, tokens: list[int]) -> int:
        """Bring its cache to these tokens, and give its guess at the next."""
        known = self._agreed + shared_prefix(self._cached[self._agreed :], tokens[self._agreed :])
        kept = self._model.keep_prefix(min(known, len(tokens) - 1))
        del self._cached[kept:]
        for start in range(kept, len(tokens), self._model.chunk):
            guess = self._forward(tokens[start : start + self._model.chunk])
        self._agreed = len(tokens)
        return guess

    def _forward(self, tokens: list[int]) -> int:
        started = time.perf_counter()
        guess = self._model.next_token([token if token < self._model.vocabulary else 0 for token in tokens])
        if len(tokens) <= 2:  # After a full acceptance, a step also reads the last drafted token.
            self._step_times.append(time.perf_counter() - started)
        self._cached += tokens
        self.passes += 1
        self.positions += len(tokens)
        return guess
