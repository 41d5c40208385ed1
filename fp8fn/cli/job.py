"""Everything about a run that can be checked before any rank starts or any weight is read."""

from dataclasses import dataclass

from fp8fn import parallel
from fp8fn.cli import UserError, models, runs
from fp8fn.cli.batches import Batches
from fp8fn.cli.documents import builtin_documents, read_documents
from fp8fn.cli.options import Options


@dataclass(frozen=True)
class Job:
    options: Options
    source: models.LanguageModel
    batches: Batches


def prepare(options: Options) -> Job:
    """Read the data and the model's description, and refuse what does not fit."""
    if options.out is not None:
        runs.check_free(options.out, resume=options.resume)
    documents = builtin_documents() if options.data is None else read_documents(options.data)
    source = models.small_llama() if options.model is None else models.pretrained(options.model)
    if source.context and options.seq_len > source.context:
        raise UserError(
            f"--seq-len is {options.seq_len}, but {source.name} takes at most {source.context}."
        )
    try:
        parallel.check_mesh(source.module, plan=None, **options.mesh)
    except ValueError as error:
        raise UserError(f"the mesh does not fit {source.name}. {error}") from None
    batches = Batches(
        source.tokenize(documents),
        str(options.data or "the built-in text"),
        batch_size=options.batch_size,
        seq_len=options.seq_len,
        seed=options.seed,
    )
    return Job(options, source, batches)
