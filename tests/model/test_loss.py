"""`model.loss` against the module's own, for models that work on their logits after the head."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tiny_models import build
from fp8fn import transform, value_and_grad
from tests.losses import plain_loss, pulled_back
from tests.support import assert_same

TOKENS = torch.arange(14).view(2, 7) * 3 + 4
LABELS = TOKENS.masked_fill(TOKENS % 5 == 0, -100)
FAMILIES = {
    "gemma2": {"final_logit_softcapping": 0.7},
    "granite": {"logits_scaling": 0.3},
    "cohere": {"logit_scale": 2.5},
}


def own_loss_and_grads(module, **inputs):
    def loss(params):
        return torch.func.functional_call(module, params, (TOKENS,), inputs).loss

    return value_and_grad(loss)({name: x.detach() for name, x in module.named_parameters()})


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "bart", "bert"])
def test_loss_is_the_modules_own(family):
    module = build(family, **FAMILIES.get(family, {}))
    model = transform(module, "none")
    ours = value_and_grad(lambda p: model.loss(p, {}, TOKENS, labels=LABELS))(model.init()[0])
    expected = own_loss_and_grads(module, labels=LABELS)
    assert_same(
        *[(x, torch.cat([*map(torch.flatten, g.values())])) for x, g in (ours, expected)], 1e-5
    )


@pytest.mark.slow
def test_capped_model_compiles_as_one_graph():
    module = build("gemma2", num_hidden_layers=0, layer_types=[], **FAMILIES["gemma2"])
    model = transform(module, "none")
    step = value_and_grad(lambda p: model.loss(p, {}, TOKENS, labels=LABELS, use_cache=False))
    ours = torch.compile(step, fullgraph=True, backend="aot_eager")(model.init()[0])
    assert_same(ours, own_loss_and_grads(module, labels=LABELS), 1e-5)


def next_token(logits, labels):
    return F.cross_entropy(
        logits[..., :-1, :].reshape(-1, logits.size(-1)), labels[:, 1:].flatten()
    )


class Tiny(nn.Module):
    """An embedding and a head, then `change(self, logits)` and `loss(logits, labels)`."""

    def __init__(self, change=lambda _, logits: logits, loss=next_token):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.scale, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, 50))
        self.change, self.loss = change, loss

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens, labels=None):
        logits = self.change(self, self.head(self.embed(tokens)))
        return (logits,) if labels is None else (self.loss(logits, labels), logits)


def in_place(_, logits):
    logits /= 3
    logits.mul_(5)
    return logits


def masked(logits, labels):
    return F.cross_entropy(logits[labels % 2 == 1], labels[labels % 2 == 1], ignore_index=7) + 0.5


@pytest.mark.parametrize(
    "parts",
    [
        {"change": lambda _, z: -2 * F.tanh(torch.mul(z.float(), 0.4)) / 3},
        {"change": lambda m, z: ((z / 2 + m.shift) * m.scale).to(z.device).contiguous()},
        {"change": lambda _, z: z[..., :-3]},
        {"change": in_place},
        {"loss": masked},
    ],
)
def test_operations_after_the_head_are_followed(parts):
    model = transform(module := Tiny(**parts), "none")
    params = model.init()[0]
    ours = value_and_grad(lambda p: model.loss(p, {}, TOKENS, labels=LABELS))
    own = value_and_grad(lambda p: torch.func.functional_call(module, p, (TOKENS, LABELS))[0])
    assert_same(ours(params), own(params), 1e-5)


def through_a_view(_, logits):
    logits.view(-1, 50).mul_(2)
    return logits


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"change": lambda _, z: z.clamp(max=1)}, "by clamp"),
        ({"change": lambda _, z: torch.sigmoid(z)}, "by sigmoid"),
        ({"change": lambda _, z: z.tanh().tanh()}, "a second tanh"),
        ({"change": lambda m, z: z.tanh() + m.shift}, "anything but a bias"),
        ({"change": lambda m, z: z * m.shift}, "a factor that"),
        ({"change": lambda _, z: z[..., 1:]}, "other classes"),
        ({"change": lambda _, z: z[torch.tensor([0, 0])]}, "an index"),
        ({"change": lambda _, z: z.view(2, 50, 7)}, "mixes tokens and classes"),
        ({"change": through_a_view}, "a view of them"),
        ({"loss": lambda z, y: next_token(z, y) * 2}, "a loss of its own kind"),
        ({"loss": lambda z, y: F.cross_entropy(z[0], y[0], label_smoothing=0.1)}, "no plain mean"),
        ({"loss": lambda z, y: y.float().mean()}, "does not come from"),
    ],
)
def test_any_other_operation_is_refused_by_name(parts, cause):
    model = transform(Tiny(**parts), "none")
    with pytest.raises(NotImplementedError, match=cause):
        model.loss(*model.init(), TOKENS, labels=LABELS)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions_line_up_with_the_tokens_that_predict(reduction):
    model = transform(module := Tiny(lambda _, z: 4 * torch.tanh(z / 3)), "none")
    params, shifted = model.init()[0], F.pad(LABELS[:, 1:], (0, 1), value=-100)

    def own(params):
        (logits,) = torch.func.functional_call(module, params, (TOKENS,))
        return plain_loss(logits, shifted, reduction)

    for labels in [
        {"labels": LABELS},
        {"shift_labels": shifted},
        {"labels": LABELS.clamp_min(0), "ignore_index": 0},
    ]:
        options = labels | {"reduction": reduction}
        ours = pulled_back(lambda p, o=options: model.loss(p, {}, TOKENS, **o), params)
        assert_same(ours, pulled_back(own, params), 1e-5)
    with pytest.raises(ValueError, match="num_items_in_batch is for a mean"):
        model.loss(params, {}, TOKENS, **options, num_items_in_batch=3)
