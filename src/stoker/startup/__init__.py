"""Takes a model's name to a running engine. `load.py` names the stages."""
