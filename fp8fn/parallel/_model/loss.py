"""A language model's chunked loss on a mesh."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fp8fn._layers.cross_entropy import Classifier, LossOptions
from fp8fn._layers.route import autocast_dtype
from fp8fn._model.huggingface.deferred import Logits, refuse
from fp8fn._model.huggingface.loss import Losses, LossLabels, labels_at_head
from fp8fn.parallel._comm.collectives import gather_over
from fp8fn.parallel._comm.mesh import ALONE, Axis, span
from fp8fn.parallel._linear.loss import sharded_loss
from fp8fn.parallel._linear.route import source_of
from fp8fn.parallel._ring.sequence import shard_sequence, unshard_sequence


class MeshLosses(Losses):
    """The loss of the whole batch.

    Attributes:
        tokens: the axes whose ranks have other labels, of which `cp` may be one.
        vocabulary: the axis that shards the head's rows.
        balanced: whether the model's balancing loss is that of the whole batch.
        scattered: whether sequence parallelism shards the tokens inside the model.
    """

    def __init__(
        self, tokens: Sequence[Axis], cp: Axis, vocabulary: Axis, balanced: bool, scattered: bool
    ) -> None:
        self.tokens, self.cp, self.vocabulary = tokens, cp, vocabulary
        self.balanced, self.scattered = balanced, scattered

    def logits(self, layer: Any, x: Tensor) -> Logits:
        if self.vocabulary == ALONE:
            return super().logits(layer, x)
        axis, weight, sequence = self.vocabulary, layer.fp8_weight(), layer.fp8_context.sequence
        dtype = autocast_dtype(x) or x.dtype
        if layer.fp8_mesh.sequence_parallel:  # in high precision, as each chunk is cast by itself
            x = layer.fp8_own_tokens(x)
            x = gather_over(x if weight.quantizes else x.to(dtype), axis, -2, sequence.shape[0])
        rows = source_of(weight).part(weight)
        head = Classifier(x, rows, layer.fp8_bias(), weight.bins, weight.recipe)
        start, _ = span(layer.out_features, axis.size, axis.rank)
        return Logits(head, dtype, start, layer.out_features)

    def cross_entropy(
        self, logits: Logits, ids: Tensor, labels: LossLabels, options: LossOptions
    ) -> Tensor:
        if labels.divisor is not None:  # which only a mesh of one rank takes
            return super().cross_entropy(logits, ids, labels, options)
        if self.cp.size > 1:  # the model has all labels, but only this rank's logits
            if logits.tokens is not None or ids.numel() != labels.ids.numel():
                refuse("takes some of its logits by position, which are sharded on the axis 'cp'")
            ids = shard_sequence(ids.reshape(labels.ids.shape), self.cp, fill=options.ignore_index)
            logits = logits.reshape(logits.head.x.shape[:-1] + logits.shape[-1:])
        ids, mean = labels_at_head(logits, ids, options.ignore_index), labels.reduction == "mean"
        classes = self.vocabulary, logits.start, logits.classes
        loss = sharded_loss(logits.head, ids, options, mean, self.tokens, *classes)
        if options.per_token and self.cp.size > 1:
            return unshard_sequence(loss, self.cp, labels.ids.shape[1])
        return loss

    def check_terms(self) -> None:
        if (self.tokens or self.scattered) and not self.balanced:
            refuse("adds a term to its loss that would be that of one rank's tokens")
