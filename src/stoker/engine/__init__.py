"""From options to a running engine: the plan, the scheduler, the runner, the sampler and `LLM`."""
