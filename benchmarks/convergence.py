"""Held-out loss of training under each recipe, beside `none` on the same weights and batches.

Each run is added to --results as it ends, and runs that are there are skipped.
convergence_report.py makes the tables and the picture.

    python benchmarks/convergence.py pretrain --compile
    python benchmarks/convergence.py finetune
    python benchmarks/convergence.py chat
"""

import argparse
import dataclasses
import functools
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from chats import Chats
from torch import Tensor
from torch.nn import functional as F

import fp8fn
from fp8fn import numerics, optim
from fp8fn._recipe import MATMULS
from fp8fn.cli import models
from fp8fn.cli.batches import Batch
from fp8fn.cli.data import Batches, load_batches
from fp8fn.cli.data.corpus import builtin_text
from fp8fn.cli.step import for_compute
from fp8fn.optim._presets import param_dtype, preset

RECIPES = ["none", "tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
EXACT_RECIPES = ["rowwise_exact", "blockwise_exact"]

# A run named "rowwise+dither+unfused" is rowwise with those changes.
CHANGES = {
    "dither": "the first weights are dithered",
    "half": "the half of the layers with more loss noise have their forward in high precision",
    "compact": "compact AdamW, on bf16 parameters",
    "muon": "Muon for the matrices in the blocks",
    "nudged": "the first weights are rounded to bf16",
    "unfused": "transform(fuse=False)",
    "forward": "only the forward matmul is in FP8",
    "backward": "only the two backward matmuls are in FP8",
}
COSINE_STEPS = 15  # of seed 0 in fine-tuning, whose gradients are compared with those in fp32


@dataclass(frozen=True, kw_only=True)
class Task:
    """What is the same in all the runs of one comparison."""

    model: str | None
    steps: int
    batch_size: int
    seq_len: int
    lr: float
    warmup: int
    decay: float  # the last share of the steps, in which the rate falls to zero along a cosine
    held_out: int  # sequences, from the end of the text
    evaluations: int


PRETRAIN = Task(
    model=None, steps=800, batch_size=8, seq_len=64, lr=1e-3, warmup=30, decay=0.75,
    held_out=512, evaluations=8,
)  # fmt: skip
FINETUNE = Task(
    model="HuggingFaceTB/SmolLM2-135M", steps=24, batch_size=2, seq_len=128, lr=1e-4, warmup=3,
    decay=0.75, held_out=32, evaluations=1,
)  # fmt: skip
CHAT = dataclasses.replace(FINETUNE, model="HuggingFaceTB/SmolLM2-135M-Instruct")

# Each task's settings, and its default runs and seeds.
TUNINGS = ["none", "rowwise", "blockwise_exact+dither", "blockwise_exact+dither+half"]
TASKS = {
    "pretrain": (PRETRAIN, [*RECIPES, "none+compact"], [0, 1, 2]),
    "finetune": (FINETUNE, TUNINGS, [0, 1, 2]),
    "chat": (CHAT, TUNINGS, [0, 1, 2]),
}


class Trainer:
    """Trains one task's model. Seeds share a recipe's compiled graph, and all share the update."""

    def __init__(self, task: Task, compile: bool = False) -> None:
        self.task, self.compile = task, compile
        self.source = models.pretrained(task.model) if task.model else models.small_llama()
        self.optimizer = functools.cache(self.optimizer)
        self.update = self.compiled(self.update)
        self.model, self.gradients = functools.cache(self.model), functools.cache(self.gradients)

    def compiled(self, f: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(f, fullgraph=True, dynamic=False) if self.compile else f

    def rate(self, done: Tensor) -> Tensor:
        task = self.task
        rising, left = (done + 1) / task.warmup, (task.steps - done) / (task.decay * task.steps)
        return task.lr * rising.clamp_max(1) * (left.clamp_max(1) * torch.pi / 2).sin().square()

    def optimizer(self, name: str) -> optim.Optimizer:
        return preset(name, self.source.module, self.rate)

    def data(self, seed: int) -> tuple[Batches | Chats, Batch]:
        """The batches of `fp8fn train`. Its held-out end of the text grows to the task's size."""
        task = self.task
        shape = {"batch_size": task.batch_size, "seq_len": task.seq_len}
        if task.model == CHAT.model:
            text, tokenizer = builtin_text(), self.source.tokenizer
            chats = Chats(text, tokenizer, held_out=task.held_out, seed=seed, **shape)
            return chats, chats.held_out
        batches = load_batches(self.source, None, seed=seed, **shape)
        held = range(len(batches.sequences))[-task.held_out :]
        batches = dataclasses.replace(batches, training=min(batches.training, held[0]), held=held)
        return batches, next(batches.held_out(task.held_out))

    def model(self, name: str) -> fp8fn.Transformed:
        base, *changes = name.split("+")
        recipe, module, head = fp8fn.Recipe.named(base), self.source.module, self.source.head
        if "forward" in changes:
            recipe = dataclasses.replace(recipe, grad_input=None, grad_weight=None)
        if "backward" in changes:
            recipe = dataclasses.replace(recipe, forward=None)
        model = fp8fn.transform(module, recipe, skip=head, fuse="unfused" not in changes)
        if "half" not in changes:
            return model
        (tokens, labels, _), (params, _) = self.data(0)[0][0], self.source.init(0, dither=True)
        report = numerics.report(
            *(model, params, model.init_state(device="cpu"), tokens),
            loss=lambda result: F.cross_entropy(result.logits.flatten(0, 1), labels.flatten()),
            use_cache=False,
        )
        noise = Counter[str]()
        for record in report.records():
            noise[record["layer"]] += (record["loss_noise"] or 0) ** 2
        careful = dataclasses.replace(recipe, forward=None)
        recipes = {"*": recipe} | {name: careful for name, _ in noise.most_common(len(noise) // 2)}
        return fp8fn.transform(module, recipes, skip=head, fuse="unfused" not in changes)

    def gradients(self, name: str) -> Callable[..., Any]:
        model = self.model(name)
        return self.compiled(fp8fn.value_and_grad(functools.partial(loss, model), argnums=(0, 1)))

    def update(
        self, optimizer: optim.Optimizer, params: Any, grads: Any, opt_state: Any
    ) -> tuple[Any, Any]:
        grads, _ = optim.clip_by_global_norm(grads, 1.0)
        return optimizer.update(params, grads, opt_state, donate=True)

    @torch.no_grad()
    def evaluate(self, name: str, params: Any, state: Any, held_out: Batch) -> float:
        """In batches of the training's size, which a scale for a whole tensor depends on."""
        model, parts = (
            self.model(name),
            held_out.split(-(-self.task.held_out // self.task.batch_size)),
        )
        total = sum(float(loss(model, params, state, *p[:2])) * p.counted for p in parts)
        return total / held_out.counted

    def run(self, name: str, seed: int) -> dict[str, Any]:
        """The curve's held-out losses are in high precision, and the others under the recipe.

        No step is skipped, so one that is not finite shows in every later loss.
        """
        task, began = self.task, time.process_time()
        batches, held_out = self.data(seed)
        changes, model = name.split("+")[1:], self.model(name)
        method = next((change for change in changes if change in ("compact", "muon")), "adamw")
        stored, _ = self.source.init(seed, dtype=param_dtype(method), dither="dither" in changes)
        if "nudged" in changes:
            stored = {key: param.bfloat16().to(param.dtype) for key, param in stored.items()}
        optimizer, params = self.optimizer(method), for_compute(stored)
        state, opt_state = model.init_state(device="cpu"), optimizer.init(stored)
        compared = COSINE_STEPS if task.model and seed == 0 and not name.startswith("none") else 0
        stops = {task.steps * (n + 1) // task.evaluations for n in range(task.evaluations)}
        before = self.evaluate(name, params, state, held_out) if task.model and not seed else None
        curve, losses, cosines = [], [], []
        for step in range(1, task.steps + 1):
            tokens, labels = (x.contiguous() for x in batches[step - 1][:2])
            value, (grads, observed) = self.gradients(name)(params, state, tokens, labels)
            if step <= compared:
                _, (exact, _) = self.gradients("none")(params, {}, tokens, labels)
                cosines.append(cosine(grads, exact))
            stored, opt_state = self.update(optimizer, stored, grads, opt_state)
            params, state = for_compute(stored), fp8fn.update_state(state, observed)
            losses.append(float(value))
            del grads
            if step in stops:
                point = {"step": step, "training": sum(losses) / len(losses)}
                curve.append(point | {"held_out": self.evaluate("none", params, {}, held_out)})
                note = f"held-out loss {curve[-1]['held_out']:.4f} at step {step}"
                print(
                    f"{name}, seed {seed}: {note}, {time.process_time() - began:.0f} s", flush=True
                )
                losses = []
        exact = curve[-1]["held_out"]
        own = exact if name.startswith("none") else self.evaluate(name, params, state, held_out)
        more = {"cosines": cosines, "in_fp8": share_in_fp8(model, params)} if cosines else {}
        return {"compiled": self.compile, "before": before, "curve": curve, "own": own, **more}


def share_in_fp8(model: fp8fn.Transformed, params: dict[str, Tensor]) -> float:
    """Of the FLOPs of the linear layers in the blocks."""
    sizes = {name: params[f"{name}.weight"].numel() for name in model.layers}
    counts = {
        name: sum(bool(getattr(r, matmul)) for matmul in MATMULS)
        for name, r in model.recipes.items()
    }
    return sum(size * counts[name] / len(MATMULS) for name, size in sizes.items()) / sum(
        sizes.values()
    )


def cosine(a: dict[str, Tensor], b: dict[str, Tensor]) -> float:
    product = sum((a[key] * b[key]).sum() for key in a)
    return float(product / optim.global_norm(a) / optim.global_norm(b))


def loss(model: Any, params: Any, state: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    logits = model.apply(params, state, tokens, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def finished(path: Path, task: Task) -> dict[tuple[str, int], dict[str, Any]]:
    """The results in `path` that have exactly the settings of `task`, by run and seed."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(r["run"], r["seed"]): r for r in records if r["task"] == dataclasses.asdict(task)}


def run_missing(
    path: Path, task: Task, names: list[str], seeds: list[int], compile: bool = False
) -> None:
    trainer = Trainer(task, compile)
    path.parent.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        for name in names:
            if (name, seed) not in finished(path, task):
                record = {"run": name, "seed": seed, **trainer.run(name, seed)}
                with path.open("a") as file:
                    print(json.dumps(record | {"task": dataclasses.asdict(task)}), file=file)


def run_name(name: str) -> str:
    base, *changes = name.split("+")
    if base not in RECIPES + EXACT_RECIPES or not set(changes) <= set(CHANGES):
        raise argparse.ArgumentTypeError(f"{name!r} is not RECIPE or RECIPE+CHANGE+...")
    return name


def main() -> None:
    changes = "; ".join(f"{name}: {meaning}" for name, meaning in CHANGES.items())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--runs", nargs="+", type=run_name, help=f"RECIPE[+CHANGE]. {changes}")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--steps", type=int, help="in place of the task's own number")
    parser.add_argument("--results", type=Path, default=Path("runs/convergence.jsonl"))
    parser.add_argument("--compile", action="store_true", help="once for each recipe")
    args = parser.parse_args()
    task, names, seeds = TASKS[args.task]
    task = dataclasses.replace(task, steps=args.steps or task.steps)
    torch.compiler.config.recompile_limit = 64  # the runs' graphs all belong to one function
    run_missing(args.results, task, args.runs or names, args.seeds or seeds, args.compile)


if __name__ == "__main__":
    main()
