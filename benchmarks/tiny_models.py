"""A tiny model of each causal language model type that transformers has."""

import inspect
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, WIDTH, HEADS, HEAD, BLOCKS = 96, 64, 4, 16, 4
_MOST_PARAMETERS = 10**7

# Each size, with the names that configs have for it.
_SIZES: dict[Any, str] = {
    WIDTH: """hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size dim
        embedding_dim lru_width mamba_d_ssm input_embedding_size output_embedding_size d_embed
        attention_hidden_size out_hidden_size ffn_hidden_size""",
    96: """vocab_size vocab_size_per_layer_input intermediate_size n_inner ffn_dim decoder_ffn_dim
        encoder_ffn_dim d_ff dff d_inner intermediate_size_mlp dense_intermediate_size dim_ff
        prefix_dense_intermediate_size unpadded_vocab_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size expert_intermediate_size moe_shared_expert_intermediate_size
        q_lora_rank kv_lora_rank o_lora_rank""",
    HEAD: """head_dim dim_head d_head kv_channels global_head_dim swa_head_dim v_head_dim
        qk_nope_head_dim hidden_size_per_layer_input index_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_head_dim attention_head_dim""",
    8: """qk_rope_head_dim rotary_dim laurel_rank mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads""",
    6: "sliding_window window_size attention_chunk_size attention_window_size",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts index_n_heads linear_num_value_heads linear_num_heads
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
        depth""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads num_experts_per_tok
        moe_topk moe_top_k moe_k top_k_experts linear_num_key_heads zero_expert_num
        num_global_key_value_heads o_groups""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    128: "max_position_embeddings n_positions max_seq_len n_ctx",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = {"num_key_value_heads", "head_dim", "n_routed_experts", "num_experts_per_tok"}
_LATENT = {"num_key_value_heads": HEADS}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2

# What the sizes above leave inconsistent, or a default config leaves out.
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": _ALTERNATING},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
}


def causal_types() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_config(model_type: str, **options: Any) -> Any:
    return _shrunk(transformers.CONFIG_MAPPING[model_type], options)


def _shrunk(cls: Any, given: dict[str, Any]) -> Any:
    """The default config of this class, with small sizes and no dropout."""
    default, names = cls(), inspect.signature(cls.__init__).parameters
    values = {name: vars(default)[name] for name in names if name in vars(default)}
    depth = next((values[n] for n in ("num_hidden_layers", "num_layers") if n in values), None)
    options: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = _shrunk(type(value), given if name == "text_config" else {})
        elif (name in SIZES and type(value) is int) or (name in _NEEDED and value is None):
            options[name] = SIZES[name]
        elif isinstance(value, list) and len(value) == depth:
            kinds = _varied(value) if name not in SIZES else [SIZES[name]] * BLOCKS
            options[name] = kinds[: given.get("num_hidden_layers", BLOCKS)]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            options[name] = value if value < 3 else 0 if "pad" in name else 2
        elif type(value) is float and any(part in name for part in ("drop", "jitter")):
            options[name] = 0.0
        elif name == "is_decoder":
            options[name] = True
    if "kv_lora_rank" in options:
        options |= {name: size for name, size in _LATENT.items() if name in names}
        options.pop("head_dim", None)
    options |= _SPECIAL.get(cls.model_type, {})
    return cls(**options | ({} if "text_config" in options else given))


def _varied(kinds: list[Any]) -> list[Any]:
    """An entry for each block, with every kind that fits."""
    distinct = [kind for index, kind in enumerate(kinds) if kind not in kinds[:index]]
    return (distinct * BLOCKS)[:BLOCKS]


def build(model_type: str, **options: Any) -> Any:
    """A model in fp32 and training mode, with the same values in each call.

    All weights get noise, so that a misplaced one shows even if it starts as zeros or ones.
    """
    config = tiny_config(model_type, **options)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"the smallest {model_type} that is known has {count:,} parameters")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for param in module.parameters():
            param.add_(torch.randn_like(param), alpha=0.05)
    return module.train()
