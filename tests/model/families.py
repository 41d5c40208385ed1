"""A tiny language model of any family in transformers."""

import transformers

SIZES = {
    **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 8},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"pad_token_id": 0, "initializer_range": 0.2, "shared_expert_intermediate_size": 8},
}


def tiny(family="Llama", **options):
    kind = getattr(transformers, f"{family}Config")
    experts = ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok")
    sizes = SIZES | {name: 2 for name in experts if hasattr(kind(), name)}
    return transformers.AutoModelForCausalLM.from_config(kind(**sizes | options)).eval()
