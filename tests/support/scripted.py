"""Makes a real engine say what a test wants. Only the sampler's choice is replaced."""

import weakref

import torch

from stoker.engine.sampler import Sampler


def script(monkeypatch, llm, answer):
    """Makes `llm` reply to each prompt's text with `answer(text)`, followed by an end token."""
    tokenizer, answers, pick = llm._tokenizer, weakref.WeakKeyDictionary(), Sampler.pick

    def scripted(self, requests, logits, rows):
        tokens = pick(self, requests, logits, rows)
        for row, request in enumerate(requests):
            if request not in answers:
                text = answer(tokenizer.decode(request.prompt))
                answers[request] = [*tokenizer.encode(text, 1 << 20, add_special_tokens=False), min(tokenizer.end_ids)]
            ids = answers[request]
            tokens[row] = torch.tensor(ids[min(len(request.tokens) - len(request.prompt), len(ids) - 1)])
        return tokens

    monkeypatch.setattr(Sampler, "pick", scripted)
