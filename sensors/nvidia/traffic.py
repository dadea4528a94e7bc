"""A card's PCIe and NVLink rates, from the driver's running totals."""

import time

_ALL_LINKS = 0xFFFFFFFF
# (field id, scope): the reading it feeds, and bytes per count.
TRAFFIC_FIELDS = {
    (197, 0): ("pcie_tx_bytes_s", 1),
    (198, 0): ("pcie_rx_bytes_s", 1),
    (138, _ALL_LINKS): ("nvlink_tx_bytes_s", 1024),
    (139, _ALL_LINKS): ("nvlink_rx_bytes_s", 1024),
}


class Traffic:
    def __init__(self) -> None:
        self._totals: dict[int, float] = {}
        self.read_t = 0.0

    def rates(self, totals: dict[int, float]) -> dict[str, float]:
        """Since the last totals. A total that went down has wrapped, and gives no rate this once."""
        now = time.monotonic()
        before, seconds = self._totals, now - self.read_t
        self._totals, self.read_t = totals, now
        return {
            name: (totals[field] - before[field]) * unit / seconds
            for (field, _), (name, unit) in TRAFFIC_FIELDS.items()
            if field in totals and field in before and totals[field] >= before[field] and seconds > 0
        }
