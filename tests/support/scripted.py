"""Makes a real engine say what a test wants. Only the sampler's choice is replaced."""

import weakref

import torch

from stoker.engine.sampler import Sampler


def script(monkeypatch, llm, answer):
    """`answer` maps a prompt's text to the answer's, which is followed by an end token."""
    tokenizer, answers, sample = llm._tokenizer, weakref.WeakKeyDictionary(), Sampler.sample

    def scripted(self, logits, requests, positions, rows):
        tokens = sample(self, logits, requests, positions, rows)
        for row, (request, position) in enumerate(zip(requests, positions, strict=True)):
            if request not in answers:
                text = answer(tokenizer.decode(request.tokens[: request.prompt_tokens]))
                answers[request] = [*tokenizer.encode(text, 1 << 20, add_special_tokens=False), min(tokenizer.end_ids)]
            ids = answers[request]
            tokens[row] = torch.tensor(ids[min(position - request.prompt_tokens, len(ids) - 1)])
        return tokens

    monkeypatch.setattr(Sampler, "sample", scripted)
