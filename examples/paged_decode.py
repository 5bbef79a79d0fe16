"""Answers several questions together, over one pool of KV blocks, as a server would.

    python examples/paged_decode.py ["A question?" ...]

Each answer has the very tokens that examples/generate.py gives for its question alone.
"""

import argparse
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from checkpoints import load
from generate import DEFAULT_MODEL
from llama import Array, Llama

from fuelcpu import ops

BLOCK_SIZE = 16
QUESTIONS = [
    "What is the capital of France?",
    "Name a prime.",
    "In one sentence, why is the sky blue during the day and red at sunset?",
    "Write a haiku about a cat that sleeps all day long.",
]


@dataclass
class Request:
    unfed: list[int]
    answer: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    fed: int = 0


class Server:
    def __init__(self, model: Llama, blocks: int) -> None:
        self.model, self.free = model, list(range(blocks))
        self.pools = np.empty((len(model.layers), 2, blocks, BLOCK_SIZE, model.kv_heads, model.head_dim), np.float32)

    def step(self, batch: Sequence[Request]) -> None:
        """Feeds whole prompts and single tokens in one pass, and adds a token to each answer."""
        counts = [len(request.unfed) for request in batch]
        lengths = [request.fed + len(request.unfed) for request in batch]
        table = np.zeros((len(batch), max(len(request.blocks) for request in batch)), np.int32)
        for row, request in zip(table, batch, strict=True):
            row[: len(request.blocks)] = request.blocks
        positions = np.concatenate([np.arange(r.fed, end) for r, end in zip(batch, lengths, strict=True)])
        slots = (
            table[np.arange(len(batch)).repeat(counts), positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        )

        def attend(pool: Array, q: Array, k: Array, v: Array) -> Array:
            ops.write_rows(pool[0].reshape(-1, *k.shape[1:]), k, slots)
            ops.write_rows(pool[1].reshape(-1, *v.shape[1:]), v, slots)
            return ops.paged_attention(q, pool[0], pool[1], table, lengths, query_lens=counts)

        tokens = [token for request in batch for token in request.unfed]
        hidden = self.model.hidden(tokens, positions, [partial(attend, pool) for pool in self.pools])
        chosen = ops.argmax(self.model.head(ops.index_select(hidden, np.cumsum(counts) - 1)))
        for request, length, token in zip(batch, lengths, chosen.tolist(), strict=True):
            request.fed, request.unfed = length, [token]
            request.answer.append(token)

    def answer(self, prompts: Sequence[list[int]], count: int, stops: Collection[int] = ()) -> list[list[int]]:
        """Up to `count` tokens for each prompt. A request joins the batch when the pool has room for all of it."""
        requests = [Request(prompt) for prompt in prompts]
        waiting, batch = deque(requests), list[Request]()
        while waiting or batch:
            if waiting and (needed := -(-(len(waiting[0].unfed) + count) // BLOCK_SIZE)) <= len(self.free):
                batch.append(waiting.popleft())
                batch[-1].blocks = [self.free.pop() for _ in range(needed)]
            elif not batch:
                raise ValueError(f"a request needs {needed} blocks, and the pool has {len(self.free)}")
            self.step(batch)
            for request in [r for r in batch if len(r.answer) == count or r.answer[-1] in stops]:
                batch.remove(request)
                self.free += request.blocks
        return [request.answer for request in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, a folder or a .gguf file")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--blocks", type=int, default=64, help=f"the pool's size, in blocks of {BLOCK_SIZE} tokens")
    args = parser.parse_args()
    try:
        if args.max_tokens < 1:
            raise ValueError("--max-tokens must be at least 1")
        checkpoint = load(args.model)
        prompts = [checkpoint.encode(question) for question in args.questions]
        server = Server(Llama(checkpoint, max(map(len, prompts)) + args.max_tokens), args.blocks)
        answers = server.answer(prompts, args.max_tokens, checkpoint.config["end_ids"])
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    assert checkpoint.tokenizer
    for question, answer in zip(args.questions, answers, strict=True):
        print(f"> {question}\n{checkpoint.tokenizer.decode(answer)}\n")


if __name__ == "__main__":
    main()
