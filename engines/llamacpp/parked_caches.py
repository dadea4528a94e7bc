"""Caches kept in RAM while `tune` tries other settings, since filling a deep one again takes long."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp as lib
import psutil

from gputop_llm.core.commands import Load

_MOST_OF_FREE_RAM = 0.25


def _layout(load: Load) -> tuple[str, str]:
    """The settings that decide how a cache is stored."""
    return load.flash_attn, load.kv


class ParkedCaches:
    def __init__(self) -> None:
        self._parked: dict[tuple[str, str], tuple[list[int], Any]] = {}

    def park(self, context: Any, load: Load, tokens: Sequence[int]) -> None:
        """Copy the cache of a context that is about to be freed, if there is RAM to spare."""
        size = lib.llama_state_seq_get_size(context, 0)
        if not tokens or size > _MOST_OF_FREE_RAM * psutil.virtual_memory().available:
            return
        state = (ctypes.c_uint8 * size)()
        if lib.llama_state_seq_get_data(context, state, size, 0) == size:
            self._parked[_layout(load)] = list(tokens), state

    def restore(self, context: Any, load: Load) -> list[int]:
        """Fill a new context with the cache parked for its settings. Returns the tokens that it now holds."""
        tokens, state = self._parked.pop(_layout(load), ([], None))
        return tokens if tokens and lib.llama_state_seq_set_data(context, state, len(state), 0) else []
