"""Chats for convergence.py, made from Python's help topics. Only the assistant's tokens count."""

from typing import Any

import numpy as np
import torch

from fp8fn.cli.batches import IGNORED, Batch

_ANSWER_CHARACTERS = 700  # enough to fill a sequence, so that none is padded


class Chats:
    """One conversation in each sequence, cut at its length. The last ones are held out."""

    def __init__(
        self, text: str, tokenizer: Any, *, batch_size: int, seq_len: int, held_out: int, seed: int
    ) -> None:
        rows, answer = [], ""
        for line in text.splitlines(keepends=True):
            if len(answer := answer + line) >= _ANSWER_CHARACTERS:
                tokens, labels = _tokenized(answer.strip(), tokenizer)
                if len(tokens) > seq_len:
                    rows.append([tokens[:seq_len], labels[1 : seq_len + 1]])
                answer = ""
        sequences = torch.tensor(rows)
        order = np.random.default_rng(seed).permutation(len(rows) - held_out)
        self._batches = sequences[order].split(batch_size)
        self.held_out = Batch(*sequences[-held_out:].unbind(1))

    def __getitem__(self, index: int) -> Batch:
        return Batch(*self._batches[index].unbind(1))


def _tokenized(answer: str, tokenizer: Any) -> tuple[list[int], list[int]]:
    topic = " ".join(answer.split()[:4])
    question = [{"role": "user", "content": f"Quote Python's manual, from '{topic}' on."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    reply = tokenizer(answer, add_special_tokens=False)["input_ids"]
    return prompt + reply, [IGNORED] * len(prompt) + reply
