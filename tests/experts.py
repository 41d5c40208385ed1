"""Tiny mixtures of experts."""

import torch
import transformers

VOCABULARY = 50

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "use_cache": False,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
_OWN = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "deepseek_v3": {
        **_LATENT,
        "v_head_dim": 8,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 24},
}
FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]


def tiny_moe(family="mixtral", **options):
    """In fp32, with four experts. Routers and the experts' biases are random, and not zero."""
    config = transformers.AutoConfig.for_model(family, **_COMMON | _OWN[family] | options)
    module = transformers.AutoModelForCausalLM.from_config(config)
    for name, x in module.state_dict().items():
        if name.endswith(("_bias", "gate.weight", "router.weight")) and not x.is_meta:
            torch.nn.init.normal_(x, std=0.2)
    return module
