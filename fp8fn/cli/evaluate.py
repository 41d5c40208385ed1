"""What a model can do: its held-out loss, a sample of its text, and which tokens it looks at."""

import math
from typing import Any

import torch
from torch import Tensor

from fp8fn import parallel
from fp8fn.cli import UserError, as_user_error
from fp8fn.cli.batches import IGNORED, Batch
from fp8fn.cli.job import Job
from fp8fn.cli.step import Training, autocast, for_compute, has_stages, make_loss, my_share
from fp8fn.parallel import P, Parallelized

_TEMPERATURE = 0.7


def _in_eval_mode(job: Job, trained: Parallelized, recipe: str) -> Parallelized:
    module, mesh = job.source.module, trained.mesh
    pipeline = job.options.pipeline
    model = parallel.parallelize(module, mesh, recipe, skip=job.skip, training=False, **pipeline)
    model.buffers.update(trained.buffers)
    return model


class Evaluator:
    """The model of a run in eval mode.

    Attributes:
        chunked: whether `loss` can follow what it does to its logits, and need not hold them.
    """

    def __init__(self, job: Job, trained: Parallelized, now: Training) -> None:
        self._job, self._model = job, _in_eval_mode(job, trained, job.options.recipe)
        self.chunked = _can_chunk_loss(_in_eval_mode(job, trained, "none"), now.weights)

    @torch.no_grad()
    def held_out_loss(self, now: Training) -> float:
        """The mean over all held-out labels, taken a microbatch at a time."""
        options, model, weights = self._job.options, self._model, now.weights
        loss, total, count = make_loss(model, chunked=self.chunked), 0.0, 0
        for part in self._job.batches.held_out(
            math.ceil(options.batch_size / options.microbatches)
        ):
            if part.counted:
                mean, _ = loss(weights, now.state, now.biases, my_share(model, part))
                total += float(mean) * part.counted
                count += part.counted
        return total / max(count, 1)

    @torch.no_grad()
    def sample(self, now: Training) -> str:
        """A held-out prompt, and how the model goes on from it. An answer ends with its turn."""
        options, source, batches = self._job.options, self._job.source, self._job.batches
        generator, mesh = torch.Generator().manual_seed(options.seed), self._model.mesh
        tokens, weights = list(batches.prompt()), now.weights
        given = weights, now.state, self._model.buffers | dict(now.biases)
        ends = _end_tokens(source) if batches.is_chat else set()
        for _ in range(source.sample_length):
            context = torch.tensor([tokens[-options.seq_len :]], device=mesh.device_type)
            with autocast(context):
                shard = self._model.apply_with_buffers(*given, context, use_cache=False)[0].logits
            last = parallel.unshard_sequence(shard, mesh["cp"], context.shape[1])[0, -1]
            whole = parallel.unshard(last, P("tp"), mesh) if self._model.shards_logits else last
            probabilities = (whole.float().cpu() / _TEMPERATURE).softmax(-1)
            if not probabilities.isfinite().all():
                break
            tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
            if tokens[-1] in ends:
                break
        return source.decode(tokens)


def _end_tokens(source: Any) -> set[int]:
    ends = source.module.generation_config.eos_token_id
    return {*(ends if isinstance(ends, list) else [ends]), source.tokenizer.eos_token_id}


@torch.no_grad()
def _can_chunk_loss(model: Parallelized, weights: dict[str, Any]) -> bool:
    tokens = torch.tensor([[1, 2, 3, 4]])
    try:
        make_loss(model)(weights, {}, {}, my_share(model, Batch(tokens, tokens, None)))
    except NotImplementedError:
        return False
    return True


def check_causal(job: Job, trained: Parallelized, now: Training) -> None:
    """Refuse a model that would see its labels, or the other documents of a sequence."""
    name, exact = job.source.name, _in_eval_mode(job, trained, "none")  # FP8's scales would tell
    # Not every model's code works under torch.func.
    with as_user_error(f"cannot train {name}: ", (ValueError, RuntimeError, NotImplementedError)):
        if _sees_second_token(exact, now, position=0, packed=False):
            raise UserError(f"{name} sees later tokens, so it cannot learn to predict them.")
        if job.batches.packed and _sees_second_token(exact, now, position=3, packed=True):
            raise UserError(f"{name} cannot keep packed documents apart. Add --no-pack.")


@torch.no_grad()
def _sees_second_token(model: Parallelized, now: Training, *, position: int, packed: bool) -> bool:
    """Of four tokens, when it predicts at `position`. If `packed`, they are two documents."""
    tokens, labels = torch.tensor([[1, 2, 3, 4]]), torch.full((1, 4), IGNORED)
    labels[0, position] = 1
    positions = torch.tensor([[0, 1, 0, 1]]) if packed else None
    unchunked, params = make_loss(model, chunked=False), for_compute(now.params)
    frozen = dict(now.frozen)

    def loss(tokens: Tensor) -> float:
        batch = my_share(model, Batch(tokens, labels, positions))
        if has_stages(model):
            return float(unchunked(params | frozen, {}, {}, batch)[0])
        # Under vjp, so that a model that torch.func refuses is found out here.
        value, *_ = torch.func.vjp(lambda p: unchunked(p | frozen, {}, {}, batch)[0], params)
        return float(value)

    first, second = loss(tokens), loss(tokens.index_fill(1, torch.tensor(1), 5))
    return abs(first - second) > 1e-4 * abs(first)
