"""Stoker runs mixture-of-experts models that do not fit in GPU memory. What is exported here is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.errors import ContextLengthError, EngineError, StokerError

__all__ = ["LLM", "ContextLengthError", "EngineError", "Logprob", "Output", "Sampling", "StokerError"]

if TYPE_CHECKING:
    from stoker.llm import LLM
    from stoker.output import Logprob, Output
    from stoker.sampling import Sampling
else:
    _MODULES = {"LLM": "llm", "Logprob": "output", "Output": "output", "Sampling": "sampling"}

    def __getattr__(name: str) -> object:
        """The engine imports torch, which takes seconds that `stoker --help` should not wait for."""
        if name not in _MODULES:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        return getattr(import_module(f"stoker.{_MODULES[name]}"), name)
