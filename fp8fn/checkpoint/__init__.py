"""How a run starts, resumes and ends: first parameters, checkpoints, and folders for serving."""

from fp8fn.checkpoint._export import export
from fp8fn.checkpoint._folder import remove
from fp8fn.checkpoint._load import load
from fp8fn.checkpoint._manifest import is_complete, read_metadata
from fp8fn.checkpoint._pretrained import from_pretrained
from fp8fn.checkpoint._save import save
from fp8fn.checkpoint._seed import from_seed, rebuild_buffers

__all__ = [
    "export",
    "from_pretrained",
    "from_seed",
    "is_complete",
    "load",
    "read_metadata",
    "rebuild_buffers",
    "remove",
    "save",
]
