"""Makes a real engine say what a test wants. Only the sampler's choice is replaced."""

import weakref

import torch

from stoker.engine.sampler import Sampler


def _replace_pick(monkeypatch, llm, pick):
    """A request that the server cut short can outlast its reply by a step, and must not meet the next test's script."""
    llm._loop.call(lambda engine: [request.cancel() for request in engine.scheduler.requests.values()])
    monkeypatch.setattr(Sampler, "pick", pick)


def think_without_end(monkeypatch, llm, opening, thought, closer, answer):
    """Makes `llm` write `opening` and then `thought` for ever, or `answer` once `closer` has been forced on it.

    Unlike `script`, it only raises the logits of those tokens, so the sampler's masks still decide. Returns a list that
    fills with whether each token had a mask.
    """
    tokenizer, pick, masked = llm._tokenizer, Sampler.pick, []

    def encode(text):
        return tokenizer.encode(text, 1 << 20, add_special_tokens=False)

    def preferring(self, draws, logits):
        logits = logits.float().clone()
        for row, (request, drafts, mask) in zip(logits, draws, strict=True):
            written = [*request.tokens[len(request.prompt) :], *drafts]
            _, is_closed, after = tokenizer.decode(written).partition(closer)
            if is_closed:
                token = [*encode(answer[len(after.lstrip()) :]), min(tokenizer.end_ids)][0]
            else:
                token = (encode(opening) + encode(thought) * (len(written) + 1))[len(written)]
            row[token] += 1000
            masked.append(mask is not None)
        return pick(self, draws, logits)

    _replace_pick(monkeypatch, llm, preferring)
    return masked


def script(monkeypatch, llm, answer):
    """Makes `llm` reply to each prompt's text with `answer(text)`, followed by an end token."""
    tokenizer, answers, pick = llm._tokenizer, weakref.WeakKeyDictionary(), Sampler.pick

    def scripted(self, draws, logits):
        tokens = pick(self, draws, logits)
        for row, draw in enumerate(draws):
            request = draw.request
            if request not in answers:
                text = answer(tokenizer.decode(request.prompt))
                answers[request] = [*tokenizer.encode(text, 1 << 20, add_special_tokens=False), min(tokenizer.end_ids)]
            ids = answers[request]
            tokens[row] = torch.tensor(ids[min(draw.position - len(request.prompt), len(ids) - 1)])
        return tokens

    _replace_pick(monkeypatch, llm, scripted)
