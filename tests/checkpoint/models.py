"""Tiny transformers models. The import is late, because ranks that load a test pay for it."""

import torch

TOKENS = torch.arange(24).view(2, 12)

_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
_TEXT = _SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def tiny(name, **options):
    import transformers

    config = transformers.AutoConfig.for_model(name, num_attention_heads=2, **_SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def tiny_gemma3_with_vision():
    import transformers

    vision = _SIZES | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=_TEXT | {"max_position_embeddings": 32},
        vision_config=vision,
        mm_tokens_per_image=1,
        image_token_index=63,
    )
    module = transformers.Gemma3ForConditionalGeneration(config)
    module.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return module


def tiny_qwen3_5_with_vision():
    import transformers

    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(text_config=_TEXT | linear | layers, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def tiny_deepseek_v2():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 2}
    return tiny("deepseek_v2", first_k_dense_replace=0, **experts, **ranks)


def tiny_mixtral():
    return tiny("mixtral", num_key_value_heads=1, num_local_experts=2)


def tiny_kimi_linear():
    """transformers joins three convolutions of its files into one."""
    linear = {"linear_head_dim": 8, "linear_num_heads": 2, "layer_types": ["linear_attention"]}
    return tiny("kimi_linear", num_key_value_heads=2, pad_token_id=0, **linear)


def tiny_gpt2():
    return tiny("gpt2", n_positions=64, bos_token_id=0, eos_token_id=0)


def hollow(build):
    with torch.device("meta"):
        return build()


def params_of(module):
    return dict(module.named_parameters())


def rounded(x, rows, cols):
    """`x` on the e4m3 grid, with a scale for each block."""
    blocks = x.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    top = torch.tensor(448.0)
    data = (blocks * (top / amax)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (data.float() * (amax / top)).view(x.shape)


def reload(path, **options):
    """The folder as transformers loads it, with no weight missing or left over."""
    import transformers

    module, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, use_kernels=False, trust_remote_code=False, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return module.requires_grad_(False)


def reload_dequantized(path):
    """A folder in either FP8 layout, with only its weights rounded."""
    import transformers
    from compressed_tensors.quantization import disable_quantization

    if "compressed-tensors" not in (path / "config.json").read_text():
        return reload(path)
    module = reload(path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    module.apply(disable_quantization)  # transformers 5.17 would still round activations
    return module


@torch.no_grad()
def logits(module, **inputs):
    return module.eval()(**{"input_ids": TOKENS} | inputs).logits
