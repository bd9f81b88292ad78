"""How the expert cache is doing. `docs/statistics.md` defines every figure."""
