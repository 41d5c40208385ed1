"""Tiny transformers models. The import is late, because ranks that load a test pay for it."""

import torch


def tiny(name, **options):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(name, num_attention_heads=2, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def tiny_gpt2():
    return tiny("gpt2", n_positions=64, bos_token_id=0, eos_token_id=0)


def hollow(build):
    with torch.device("meta"):
        return build()
