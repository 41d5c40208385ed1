"""Tokenizers, chat templates and files for the tests of data."""

import functools
import json
from pathlib import Path

import tokenizers
import transformers

from fp8fn.cli.data.corpus import builtin_text, load_corpus
from fp8fn.cli.language_model import LanguageModel
from tests.support import tiny_llama

MARKERS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|system|>"),
    *("<|tool|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"),
    *("<think>", "</think>"),
]

# Each template is its own reference: ⟦ and ⟧ enclose what the assistant writes.
_CALLS = """{% for call in m.tool_calls or [] %}{{ '<call>' + call.function.name + ' ' +
    (call.function.arguments | tojson) + '</call>' }}{% endfor %}"""
_TOOLS = (
    "{% if tools %}{{ '<|im_start|>system\\n' + (tools | tojson) + '<|im_end|>\\n' }}{% endif %}"
)
TEMPLATES = {
    "ChatML": _TOOLS
    + """{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}⟦{{ m.content }}CALLS<|im_end|>⟧
    {%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}
    {%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    # Reasoning is kept only after the last question, and the last turn has it even if it is empty.
    "like Qwen3": _TOOLS
    + """{% set ns = namespace(asked=0) %}
    {%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}
    {%- endfor %}
    {%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}⟦
    {%- set inline = m.content.split('</think>')[:-1] | join | replace('<think>', '') %}
    {%- set thought = m.reasoning_content or inline | trim %}
    {%- if loop.index > ns.asked and (loop.last or thought) %}
    {{- '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}
    {{- m.content.split('</think>')[-1].lstrip('\\n') }}CALLS<|im_end|>⟧
    {%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}
    {%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    # A finished conversation gets an end of its own.
    "like Phi-3": """{% for m in messages %}{{ '<|' + m.role + '|>\\n' }}
    {%- if m.role == 'assistant' %}⟦{{ m.content }}CALLS<|end|>⟧
    {%- else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}
    {{- '<|assistant|>\\n' if add_generation_prompt else eos_token }}""",
    # The last turn and a call end with other tokens, and only the last keeps its reasoning.
    "like gpt-oss": """{% for m in messages %}{{ '<|start|>' + m.role }}
    {%- if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>
    {%- elif m.tool_calls %}⟦ to={{ m.tool_calls[0].function.name }}<|message|>
    {{- m.tool_calls[0].function.arguments | tojson }}<|call|>⟧
    {%- elif loop.last and not add_generation_prompt %}⟦{% if m.reasoning_content -%}
    <|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant{% endif -%}
    <|channel|>final<|message|>{{ m.content }}<|return|>⟧
    {%- else %}⟦<|channel|>final<|message|>{{ m.content }}<|end|>⟧{% endif %}{% endfor %}
    {%- if add_generation_prompt %}<|start|>assistant{% endif %}""",
    # It starts with the BOS token, trims, and its generation prompt is no prefix of a turn.
    "like DeepSeek": """{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' }}
    {%- if m.role == 'assistant' %}⟦{{ m.content | trim }}CALLS</s>⟧
    {%- else %}{{ m.content }}{% endif %}{% endfor %}
    {%- if add_generation_prompt %}{{ '<|assistant|><think>\\n' }}{% endif %}""",
    "a tag before the end": """{% for m in messages %}<{{ m.role }}>
    {%- if m.role == 'assistant' %}⟦{{ m.content }}CALLS</assistant><|end|>⟧
    {%- else %}{{ m.content }}</{{ m.role }}><|end|>{% endif %}{% endfor %}
    {%- if add_generation_prompt %}<assistant>{% endif %}""",
    # The last turn ends with another token, after calls too.
    "like OLMo 3": """{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}⟦{{ m.content }}CALLS
    {{- '<|end|>' if loop.last else '<|im_end|>' }}⟧
    {%- else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}
    {%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    # It has no generation prompt.
    "like Mistral": """{{ bos_token }}{% for m in messages %}
    {%- if m.role == 'assistant' %}⟦{{ m.content }}CALLS</s>⟧
    {%- elif m.role == 'user' %}[INST] {{ m.content }} [/INST]
    {%- else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}{% endfor %}""",
}
TEMPLATES = {name: text.replace("CALLS", _CALLS) for name, text in TEMPLATES.items()}
_ENDS = {"ChatML": "<|im_end|>", "like Qwen3": "<|im_end|>", "like gpt-oss": "<|return|>"}


@functools.cache
def _backend(kind):
    """BPE that splits into words as GPT-2's does, or that marks spaces as Llama 2's does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    options = {"vocab_size": 400, "special_tokens": MARKERS, "show_progress": False}
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        options["initial_alphabet"] = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        [builtin_text()[:20_000]], tokenizers.trainers.BpeTrainer(**options)
    )
    return backend.to_str()


@functools.cache
def _module():
    return tiny_llama(vocab_size=400, max_position_embeddings=1024)


def source(template="ChatML", *, bos=False, eos=True, kind="bytes", markers=False):
    """A model with a template of TEMPLATES, any other, or none. With `bos`, texts start with it."""
    backend = tokenizers.Tokenizer.from_str(_backend(kind))
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    end = _ENDS.get(template, "</s>") if eos else None
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token=end
    )
    if template:
        marks = ("{% generation %}", "{% endgeneration %}") if markers else ("", "")
        text = TEMPLATES.get(template, template)
        tokenizer.chat_template = text.replace("⟦", marks[0]).replace("⟧", marks[1])
    return LanguageModel("the model", _module(), tokenizer)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def jsonl(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def encoded(model, *patterns):
    """Each record's tokens and labels."""
    corpus = load_corpus(model, patterns)
    spans = (slice(*corpus.bounds[i : i + 2]) for i in range(len(corpus)))
    return [tuple(array.tolist() for array in corpus.read(span)) for span in spans]


def marked(model, *patterns):
    """Each record's text, with ⟦ and ⟧ around the tokens that count."""
    texts = []
    for tokens, labels in encoded(model, *patterns):
        edges = [i for i in range(1, len(tokens)) if (labels[i] < 0) != (labels[i - 1] < 0)]
        texts.append("")
        for start, end in zip([0, *edges], [*edges, len(tokens)], strict=True):
            text = model.tokenizer.decode(tokens[start:end])
            assert labels[start] == -100 or labels[start:end] == tokens[start:end]
            texts[-1] += text if labels[start] == -100 else f"⟦{text}⟧"
    return texts
