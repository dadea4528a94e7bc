"""Finding a driver's cards in sysfs."""

import re
from pathlib import Path
from typing import NamedTuple

from gputop_llm.sensors.sysfs import read_pairs, read_text, sysfs_root


class Found(NamedTuple):
    slot: str
    """The PCI address, as `0000:0c:00.0`."""
    folder: Path
    driver: str
    pci_id: str
    """Vendor and device, as `1002:73BF`."""
    revision: str


def find_cards(*drivers: str) -> list[Found]:
    """In the order of their PCI addresses, since the kernel's card numbers change between boots."""
    found = []
    for folder in (sysfs_root() / "class/drm").glob("card*"):
        is_card = re.fullmatch(r"card\d+", folder.name)  # A connector is called card0-DP-1.
        facts = read_pairs(folder / "device/uevent", "=") if is_card else {}
        if facts.get("DRIVER") in drivers and "PCI_SLOT_NAME" in facts:
            revision = read_text(folder / "device/revision").removeprefix("0x").upper()
            pci_id = facts.get("PCI_ID", "").upper()
            found.append(Found(facts["PCI_SLOT_NAME"], folder, facts["DRIVER"], pci_id, revision))
    return sorted(found)
