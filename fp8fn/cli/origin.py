"""Where a pretrained model's weights are, which ones they are, and reading them."""

import contextlib
import copy
import fnmatch
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

from fp8fn._quantized import Quantized, dequantize
from fp8fn.checkpoint import _stored
from fp8fn.checkpoint._adapters import base_of
from fp8fn.checkpoint._architecture import drop_quantization
from fp8fn.checkpoint._companions import OF_MODEL, OF_TOKENIZER, local_folder
from fp8fn.checkpoint._files import as_bytes
from fp8fn.checkpoint._matching import Entries, dropped, find, match
from fp8fn.checkpoint._module import aliases
from fp8fn.checkpoint._pretrained import read_stored, same_values
from fp8fn.checkpoint._stored import Entry
from fp8fn.cli import UserError
from fp8fn.cli.configs import loading, read_config

_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of each tensor, for the fingerprint


class Origin(NamedTuple):
    """A folder's absolute path or a hub id. Once `pinned`, it stands for one set of weights."""

    name: str
    revision: str | None = None
    fingerprint: str | None = None

    @staticmethod
    def of(name: str) -> "Origin":
        if Path(name).is_dir():
            return Origin(str(Path(name).resolve()))
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(f"cannot load the model {name!r}: there is no such folder.")
        return Origin(name)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def pinned(self) -> "Origin":
        with loading(self.name):
            folder = self._folder()
            revision = None if self.is_local else folder.name
            return Origin(self.name, revision, _fingerprint(_stored.contents(folder)))

    def check(self) -> None:
        """The weights must be those that were pinned."""
        if self.fingerprint is None:
            return
        if self.is_local and not Path(self.name).is_dir():
            raise UserError(f"the base is no longer in {self.name}. Give its place with --model.")
        if self.pinned().fingerprint != self.fingerprint:
            raise UserError(
                f"the weights in {self.name} are not those that the adapters were trained on. Give "
                "the run's own base with --model."
            )

    def fetch_companions(self) -> None:
        """Have a hub model's processor files and the like in the cache."""
        if self.is_local:
            return
        try:
            files = huggingface_hub.list_repo_files(self.name)
        except Exception:  # offline, where the cache has to do. The errors vary with the client.
            return
        with loading(self.name):
            for pattern in (*OF_MODEL, *OF_TOKENIZER):
                for file in fnmatch.filter(files, pattern):
                    self._download(file)

    def stores_own_head(self, module: Any) -> bool:
        """Whether the files hold a head unlike the embedding that `module` ties it to."""
        tied = [group for group in aliases(module).values() if group[1:]]
        # A failure here is met again by a command that reads the weights. Others do not need them.
        with contextlib.suppress(Exception):
            if tied and self._may_store([alias for group in tied for alias in group[1:]]):
                entries, _ = match(module, _stored.contents(self._folder()), strict=False)
                groups = [entries.get(group[0], []) for group in tied]
                return any(not same_values(group[0], x) for group in groups for x in group[1:])
        return False

    def dtype(self) -> torch.dtype:
        """That of the first weight, by which transformers goes if the config names none."""
        with contextlib.suppress(Exception):  # as in `stores_own_head`
            entries = _stored.contents(local_folder(self.name) or Path(self.name))
            return next(x.read().dtype for x in entries if x.is_float and not x.scale)
        return torch.float32

    def entries(self, module: Any) -> tuple[Entries, list[str]]:
        """What the files hold for each tensor of `module`, and the keys that belong to none."""
        self.check()
        folder = self._folder()
        found = _stored.contents(folder)
        try:
            entries, unused = find(module, folder, found)
        except NotImplementedError:
            converted, unused = _converted(base_of(module), folder, found)
            entries, _ = find(module, folder, converted, rename=False)
        return entries, [*unused, *dropped(module, found)]

    def _may_store(self, names: list[str]) -> bool:
        """For a hub id, this is asked of the files' headers, which spares most a download."""
        cached = local_folder(self.name)
        if self.is_local or (cached and any((cached / n).exists() for n in _stored.USUAL_FILES)):
            return True
        keys = huggingface_hub.get_safetensors_metadata(self.name).weight_map
        return any(key.endswith(tuple(names)) for key in keys)

    def _folder(self) -> Path:
        if self.is_local:
            return Path(self.name)
        # File by file, as transformers does: mirrors of the hub may not list a commit's files.
        for name in _stored.USUAL_FILES:
            try:
                first = self._download(name, self.revision)
            except huggingface_hub.errors.EntryNotFoundError:
                continue
            index = json.loads(first.read_bytes())["weight_map"] if first.suffix == ".json" else {}
            for other in sorted({"config.json", *index.values()}):
                self._download(other, revision=first.parent.name)
            return first.parent
        raise FileNotFoundError("it has no weights on the hub or in the cache.")

    def _download(self, file: str, revision: str | None = None) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.name, file, revision=revision))


def _fingerprint(entries: list[Entry]) -> str:
    """Of each tensor's name, dtype, shape and a sample of its bytes, however files divide them."""
    digest = hashlib.sha256()
    for entry in sorted([*entries, *(x.scale for x in entries if x.scale)], key=lambda x: x.key):
        digest.update(repr((entry.key, entry.dtype, entry.shape)).encode())
        data = as_bytes(entry.read().contiguous()).flatten().numpy()
        last = max(len(data) - _SAMPLE_BYTES, 0)
        for start in sorted({last * i // (_SAMPLES - 1) for i in range(_SAMPLES)}):
            digest.update(data[start : start + _SAMPLE_BYTES].tobytes())
    return digest.hexdigest()[:16]


def _converted(base: Any, folder: Path, found: list[Entry]) -> tuple[list[Entry], list[str]]:
    """The tensors of files that only transformers can map to the model, and the keys left over.

    It reads them whole.
    """
    config, quantization = copy.deepcopy(base.config), drop_quantization(read_config(str(folder)))
    if quantization:
        config.quantization_config = quantization | {"dequantize": True, "run_compressed": False}
    narrow = all(entry.dtype == "BF16" for entry in found if entry.is_float)
    full, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.bfloat16 if narrow else torch.float32,
        trust_remote_code=False,
        use_kernels=False,  # they are code from the hub too
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{folder} lacks {len(missing)} of its weights, such as {missing[0]}.")
    stored = {entry.key: entry for entry in found}

    def as_stored(entry: Entry) -> Entry:
        """The files' own entry, in FP8 or bf16, where transformers did no more than widen it."""
        own = stored.get(entry.key)
        if own is None or own.shape != entry.shape or own.dtype == entry.dtype:
            return entry
        values = read_stored(own.key, [own], torch.float32)
        values = dequantize(values) if isinstance(values, Quantized) else values
        is_same = torch.allclose(values.float(), entry.read().float(), rtol=2**-7, atol=0)
        return own if is_same else entry

    scales = ("_scale", "_scale_inv", "_zero_point") if quantization else ()
    tensors = {key: x for key, x in full.state_dict().items() if not key.endswith(scales)}
    return [as_stored(entry) for entry in _stored.held(tensors)], sorted(report["unexpected_keys"])
