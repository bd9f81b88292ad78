"""Stoker runs mixture-of-experts models that do not fit in GPU memory. What is exported here is the public API."""

from stoker.engine.llm import LLM
from stoker.engine.output import Logprob, Output
from stoker.engine.sampling import Sampling
from stoker.errors import ContextLengthError, EngineError, StokerError

__all__ = ["LLM", "ContextLengthError", "EngineError", "Logprob", "Output", "Sampling", "StokerError"]
