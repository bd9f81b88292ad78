"""Speculative decoding: a step also runs guesses of the next tokens, and keeps those that the model would have sampled.

On the host, each request's drafters (`lookup.py`, `mtp.py`) say what they could offer, and `controller.py` picks the
step's depth from that and from `costs.py`. On the device, `device_drafts.py` and `mtp_runner.py` fill in the drafts.
"""
