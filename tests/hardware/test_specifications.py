import pytest

from stoker import StokerError
from stoker.hardware.specifications import CARDS, Specification, parse_card, parse_ram, specification_of
from stoker.planning.machine_flags import MachineFlags


@pytest.mark.parametrize(
    ("typed", "name", "gib"),
    [
        ("RTX 3060", "RTX 3060", 12),
        (" rtx3060 (8 GB)", "RTX 3060", 8),
        ("4060ti 16gb", "RTX 4060 Ti", 16),
        ("rtx-4060-ti-16G", "RTX 4060 Ti", 16),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", "RTX 4070 Laptop", 8),
        ("RTX 4070 Ti SUPER", "RTX 4070 Ti Super", 16),
        ("AMD Radeon RX 7900 XTX 24 GiB", "RX 7900 XTX", 24),
    ],
)
def test_cards_as_people_type_them(typed, name, gib):
    card = parse_card(typed)
    assert (card.name, card.gib) == (name, gib)


def test_every_card_is_found_by_its_name_and_size():
    assert [parse_card(f"{card.name} {card.gib}GB") for card in CARDS] == list(CARDS)


@pytest.mark.parametrize("typed", ["", "RTX", "RTX 3060 Laptop", "RTX 3090 48GB", "RTX 5060 Ti"])
def test_a_card_that_is_unknown_or_ambiguous_is_never_taken_for_another(typed):
    with pytest.raises(StokerError, match="--card"):
        parse_card(typed)


def test_the_card_in_this_machine_is_found_by_its_drivers_name_and_size():
    sizes = (int(gib * 2**30) for gib in (11.6, 7.7))
    assert [specification_of("NVIDIA GeForce RTX 3060", size).gpu_gb_s for size in sizes] == [360, 240]
    assert specification_of("NVIDIA H100 80GB HBM3", 80 << 30) == Specification()


@pytest.mark.parametrize(("typed", "gb_s"), [("ddr4-3200", 51.2), (" DDR5 6000 MT/s", 96), ("ddr5_5600mhz", 89.6)])
def test_ram_as_people_type_it(typed, gb_s):
    assert parse_ram(typed)[0] == gb_s


@pytest.mark.parametrize(
    ("flags", "gb_s"),
    [
        ({"card": "RTX 5070"}, 63),
        ({"card": "RTX 5070", "ram": "ddr4-3200"}, 31.5),
        ({"card": "RTX 4060", "ram": "ddr5-6000"}, 15.75),
        ({"card": "RTX 5070", "link_bandwidth": "8 GB/s"}, 8),
    ],
)
def test_the_link_is_the_slower_of_the_cards_and_the_mainboards(flags, gb_s):
    assert MachineFlags(**flags).specification.link_gb_s == pytest.approx(gb_s, rel=0.001)
