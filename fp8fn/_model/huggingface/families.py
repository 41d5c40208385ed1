"""What no interface of transformers tells of a model family. A new family is added here."""

# Decoders that only hand their mask to the attention function, by the layers to which they apply
# the config's `sliding_window`. A name is that of the decoder's class, without "Model". The tests
# compare each with its own attention.
NO_LAYER_SLIDES = (
    *("Apertus", "Arcee", "Cohere", "Ernie4_5", "Gemma", "Glm", "Glm4", "Glm4Moe", "GPT2"),
    *("GPTBigCode", "GPTNeoX", "Granite", "GraniteMoe", "Helium", "HunYuanDenseV1", "Llama"),
    *("Olmo", "Olmo2", "Olmoe", "Phi", "SeedOss", "DeepseekV2", "DeepseekV3"),
)
ALL_LAYERS_SLIDE = ("Ministral3", "Mistral", "Mixtral", "Phi3", "Phimoe", "Qwen3Moe", "Starcoder2")
LAYER_TYPES_SLIDE = (
    *("Cohere2", "Exaone4", "Gemma3Text", "Ministral", "Olmo3", "Qwen2", "Qwen2Moe", "Qwen3"),
    *("SmolLM3", "Gemma2", "GptOss"),
)
FAMILIES = (*NO_LAYER_SLIDES, *ALL_LAYERS_SLIDE, *LAYER_TYPES_SLIDE)
# Those whose cap or sinks "sdpa" lacks, so that they are served under "eager" too.
EAGER_FAMILIES = ("Gemma2", "GptOss")

# Parts of the names of layers that hold several projections end to end.
JOINED_PROJECTIONS = ("qkv", "query_key_value", "gate_up", "c_attn")

# Classes whose `forward` is that of a linear layer.
LINEAR_FORWARDS = ("Conv1D.forward", "FalconLinear.forward")
