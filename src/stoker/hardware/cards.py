"""The graphics cards as Linux lists them, whether or not torch can use them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.hardware.host import read_system_file

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}  # PCI vendor ids, with `Device.vendor`'s names
_CLASSES = "0x03", "0x12"  # display controllers, and accelerators such as the MI300
_OTHER_DRIVERS = "nouveau", "nova", "radeon", "vfio-pci"  # torch cannot compute through these
_TORCH_BUILDS = {"nvidia": "CUDA", "amd": "ROCm", "intel": "XPU"}


@dataclass(frozen=True)
class Card:
    address: str
    vendor: str
    driver: str | None  # the kernel's module
    driver_version: str | None
    lanes: int  # PCIe lanes in use
    most_lanes: int  # that the card could use

    @property
    def has_driver(self) -> bool:
        return self.driver is not None and self.driver not in _OTHER_DRIVERS

    @property
    def torch_build(self) -> str:
        return _TORCH_BUILDS[self.vendor]


def pci_folder(properties: Any, root: Path = Path("/")) -> Path:
    """The folder in sysfs of the CUDA or ROCm device with these properties, which are torch's."""
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    return root / "sys/bus/pci/devices" / address


def find_cards(root: Path = Path("/")) -> list[Card]:
    """Lists the cards that have a PCIe link, which leaves out Intel's integrated graphics. WSL2 lists none.

    The link's speed is not read: an idle card lowers it.
    """
    cards = []
    for folder in sorted(each.resolve() for each in root.glob("sys/bus/pci/devices/*")):
        vendor = read_system_file(folder / "vendor")
        if vendor not in _VENDORS or not read_system_file(folder / "class").startswith(_CLASSES):
            continue
        # AMD's and Intel's cards have a switch of their own, and only its outer end is in the slot.
        # The first folder is the processor's port, whose vendor may be the card's.
        path = [each for each in (*reversed(folder.parents), folder) if (each / "vendor").exists()]
        slot = next((each for each in path[1:] if read_system_file(each / "vendor") == vendor), folder)
        lanes, most_lanes = (int(read_system_file(slot / f"{kind}_link_width") or 0) for kind in ("current", "max"))
        if lanes:
            driver = (folder / "driver").resolve().name if (folder / "driver").exists() else None
            version = read_system_file(folder / "driver/module/version") or None
            cards.append(Card(folder.name, _VENDORS[vendor], driver, version, lanes, most_lanes))
    return cards
