"""The files of a model's folder that are neither its config nor its weights."""

import shutil
from pathlib import Path
from typing import Any

# What transformers' models and tokenizers do not write again when they are saved.
OF_MODEL = (
    *("*processor_config.json", "audio_tokenizer_config.json", "chat_template.json"),
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
)
OF_TOKENIZER = ("tokenizer.model",)


def write(folder: Path, model: Any, tokenizer: Any) -> None:
    """The generation config, the tokenizer, and the files that came with the model."""
    if (generation := getattr(model, "generation_config", None)) is not None:
        # save_pretrained refuses settings that load and work, such as a temperature alone.
        generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    for owner, patterns in ((model.config, OF_MODEL), (tokenizer, OF_TOKENIZER)):
        if source := local_folder(getattr(owner, "name_or_path", None)):
            for file in [file for pattern in patterns for file in source.glob(pattern)]:
                if file.is_file() and not (folder / file.name).exists():
                    shutil.copyfile(file, folder / file.name)


def local_folder(name: str | None) -> Path | None:
    """The folder with this name, or that of this hub id in the cache. Nothing is downloaded."""
    import huggingface_hub

    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # a path that is gone, and is no id
        return None
    return Path(config).parent if isinstance(config, str) else None
