"""Calling NVML so that a failure costs one reading, and an unsupported call is made once."""

import math
import time
from collections.abc import Hashable
from typing import Any

import pynvml

_UNSUPPORTED = {3, 13, 25}  # not supported, function not found, struct version mismatch
_NO_PERMISSION = 4
_LOST = {15, 16}  # off the bus, reset required
_PERMISSION_RETRY_S = 30.0
_FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Calls:
    """The calls for one device."""

    def __init__(self) -> None:
        self._retry_at: dict[Hashable, float] = {}
        self.last_error: int | None = None
        self.lost = False

    def unsupported(self, key: Hashable) -> bool:
        return self._retry_at.get(key) == math.inf

    def __call__(self, function: str, *args: object, key: Hashable = None) -> Any:
        """The call's result, or None. `key` tells apart uses of one function that can fail separately."""
        key = key or function
        if self._waiting(key):
            return None
        try:
            return getattr(pynvml, f"nvml{function}")(*args)
        except pynvml.NVMLError as error:
            self._failed(key, error.value)
        except Exception:
            # Not all are NVMLErrors: the binding is too old or too new for the call, or a string is garbled.
            self._retry_at[key] = math.inf
        return None

    def newest(self, function: str, older_function: str, *args: object) -> Any:
        """Call `function`, or the older one where the driver or the binding lacks it."""
        result = self(function, *args)
        return self(older_function, *args) if self.unsupported(function) else result

    def fields(self, handle: object, wanted: list[tuple[int, int]]) -> dict[int, float]:
        """Field values by id, for (id, scope) pairs. The call succeeds even when its entries fail."""
        asked = [field for field in wanted if not self._waiting(field)]
        entries = self("DeviceGetFieldValues", handle, asked) if asked else None
        values = {}
        for field, entry in zip(asked, entries or (), strict=False):
            if entry.nvmlReturn != 0:
                self._failed(field, entry.nvmlReturn)
            elif entry.valueType < len(_FIELD_MEMBERS):
                values[field[0]] = getattr(entry.value, _FIELD_MEMBERS[entry.valueType], None)
        return {key: value for key, value in values.items() if value is not None and math.isfinite(value)}

    def _waiting(self, key: Hashable) -> bool:
        return key in self._retry_at and time.monotonic() < self._retry_at[key]

    def _failed(self, key: Hashable, code: int) -> None:
        self.last_error = code
        if code in _UNSUPPORTED:
            self._retry_at[key] = math.inf
        elif code == _NO_PERMISSION:
            self._retry_at[key] = time.monotonic() + _PERMISSION_RETRY_S
        elif code in _LOST:
            self.lost = True
