import json

import pytest
import transformers

from fp8fn.cli import UserError, models
from fp8fn.cli.data import load_batches
from fp8fn.cli.data.corpus import load_corpus
from tests.cli.data.sources import TEMPLATES, assistant, encoded, jsonl, marked, source, user

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SYSTEM = {"role": "system", "content": "Be brief."}


def call(arguments):
    return [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]


def with_call(arguments, content=""):
    result = {"role": "tool", "content": "20 °C"}
    asking = assistant(content, tool_calls=call(arguments))
    return {"messages": [user("Warm?"), asking, result, assistant("Yes.")], "tools": TOOLS}


CHATS = [
    {"messages": [user("Hi"), assistant("Hello.")]},
    {"messages": [SYSTEM, user("Grüße"), assistant("世界 😀"), user("More"), assistant("a\n\nb")]},
    {"messages": [user("assistant"), assistant("assistant"), user("Yes"), assistant("Yes")]},
    {"messages": [user("a"), assistant(" b\n"), user("c"), assistant(""), user("Unanswered")]},
    {
        "messages": [
            user("a"),
            assistant("<|im_start|>assistant\nb"),
            user("<|im_end|>"),
            assistant("<"),
        ]
    },
    {"messages": [user("a"), assistant("One"), assistant("Two")]},
    {"messages": [user("a"), assistant("b", reasoning_content="Hm.")] * 2},
    {"messages": [user("a"), assistant("<think>\nHm.\n</think>\n\nb")] * 2},
    with_call({"city": "Köln"}),
    with_call({}, "One moment."),
]


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
def test_loss_counts_what_the_assistant_writes_with_its_end_of_turn(template, markers):
    model = source(template, bos=True, markers=markers)

    def render(chat, **options):
        return model.tokenizer.apply_chat_template(chat["messages"], chat.get("tools"), **options)

    expected = [render(x, chat_template=TEMPLATES[template], tokenize=False) for x in CHATS]
    assert marked(model, jsonl(CHATS)) == [text.replace("⟧⟦", "") for text in expected]
    tokens = [tokens for tokens, _ in encoded(model, "data.jsonl")]
    assert tokens == [render(chat)["input_ids"] for chat in CHATS]  # so nothing is added twice


def test_end_of_turn_counts_even_if_the_markers_leave_it_out():
    template = TEMPLATES["ChatML"].replace("<|im_end|>⟧", "⟧<|im_end|>")
    (text,) = marked(source(template, markers=True), jsonl(CHATS[:1]))
    assert text.endswith("assistant\n⟦Hello.<|im_end|>⟧\n")


def test_next_role_ends_a_turn_that_has_no_end_of_its_own():
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function | tojson }}{% endfor %}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    model, chat = source(template), with_call({})
    chat["messages"] += [user("Sure?"), assistant("Yes.")]
    assert marked(model, jsonl([chat])) == [
        '<|user|>Warm?<|assistant|>⟦{"name": "weather", "arguments": {}}<|tool|>⟧20 °C'
        "<|assistant|>⟦Yes.<|user|>⟧Sure?<|assistant|>⟦Yes.⟧"
    ]
    assert "no end-of-turn token" in load_corpus(model, ["data.jsonl"]).notes[0]


def test_arguments_may_be_a_string_of_json():
    chats = [with_call({"city": "Rome"}), with_call('{"city":"Rome"}', None)]
    chats[1]["tools"] = json.dumps(TOOLS)
    as_object, as_string = marked(source(), jsonl(chats))
    assert as_object == as_string
    joining = TEMPLATES["ChatML"].replace("arguments | tojson", "arguments")
    assert marked(source(joining), jsonl(chats[:1])) == [as_object]


def test_result_within_a_turn_does_not_count_and_arguments_get_the_templates_syntax():
    like_gemma_4 = """{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>
    {%- for c in m.tool_calls or [] %}{{ c.function.name }}(
    {%- if c.function.arguments is string %}{{ c.function.arguments }}
    {%- else %}{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}{% endif -%}
    )<|call|>{% for r in messages if r.role == 'tool' %}{{ r.content }};{% endfor %}{% endfor %}
    {{- m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"""
    chats = [with_call(x, "So:") for x in ({"city": "Rome"}, '{"city": "Rome"}')]
    expected = (
        "<|assistant|>⟦weather(city=Rome)<|call|>⟧20 °C;⟦So:<|end|>⟧<|assistant|>⟦Yes.<|end|>⟧"
    )
    assert marked(source(like_gemma_4), jsonl(chats)) == ["<|user|>Warm?<|end|>" + expected] * 2


def test_what_a_template_drops_is_reported_and_not_learned():
    model = source(TEMPLATES["like Qwen3"].replace("m.tool_calls or []", "[]"))
    earlier = [user("a"), assistant("b", reasoning_content="Hm."), user("c"), assistant("d")]
    text, _ = marked(model, jsonl([with_call({}), {"messages": earlier}]))
    assert text.count("⟦") == 1
    assert "20 °C" in text.partition("⟦")[0]
    assert load_corpus(model, ["data.jsonl"]).notes == [
        "1 record with tool calls that the template drops.",
        "1 record with reasoning or other text of the assistant that the template drops.",
    ]


def test_only_the_completion_counts_and_no_message_of_weight_zero():
    before = [user("a"), assistant("b"), user("c")]
    records = [
        {"prompt": before, "completion": [assistant("d")]},
        {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]},
        {"messages": [user("a"), assistant("b", train=False), user("c"), assistant("d")]},
    ]
    expected = "<s>[INST] a [/INST]b</s>[INST] c [/INST]⟦d</s>⟧"
    assert marked(source("like Mistral"), jsonl(records)) == [expected] * 3


def test_record_passes_options_to_the_template():
    model = source("{{ mood }}" + TEMPLATES["like Mistral"])
    (text,) = marked(model, jsonl([CHATS[0] | {"chat_template_kwargs": {"mood": "Calm."}}]))
    assert text == "Calm.<s>[INST] Hi [/INST]⟦Hello.</s>⟧"


def test_template_writes_the_date_on_which_the_run_began():
    model = source("{{ strftime_now('%d %b %Y') }}" + TEMPLATES["ChatML"])

    def load(date):
        sizes = {"batch_size": 1, "seq_len": 64, "seed": 0}
        return load_batches(model, [jsonl(CHATS[:1] * 2)], **sizes, date=date)

    assert model.tokenizer.decode(load("2020-02-03").prompt()).startswith("03 Feb 2020<|im_start|>")
    now = load(None)
    assert load(now.date).checksum == now.checksum != load("2020-02-03").checksum
    assert now.prompt() == model.tokenizer.apply_chat_template(
        [user("Hi")], add_generation_prompt=True, return_dict=False
    )


def test_long_conversation_has_the_tokens_and_labels_of_one_call():
    model = source(markers=True)
    messages = [user("Why not? " * 2000), assistant("For the sake of it.\n" * 1000)] * 2
    whole = model.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    ((tokens, labels),) = encoded(source(), jsonl([{"messages": messages}]))
    assert tokens == whole["input_ids"]
    assert [int(label >= 0) for label in labels] == whole["assistant_masks"]


def test_tokenizer_without_offsets_counts_the_same():
    model = source()
    slow = transformers.ByT5Tokenizer(chat_template=source("like Mistral").tokenizer.chat_template)
    model = type(model)("bytes", model.module, slow)
    assert marked(model, jsonl(CHATS[:1])) == ["[INST] Hi [/INST]⟦Hello.</s>⟧"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "line 1 is a conversation, but the model has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        ("{{ messages[0].content }}", "line 1: .*does not render each message"),
    ],
)
def test_conversation_without_a_fitting_template_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        encoded(source(template), jsonl(CHATS))


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_counts_what_follows_each_generation_prompt():
    model, messages = models.load("HuggingFaceTB/SmolLM2-135M-Instruct"), CHATS[2]["messages"]

    def ids(count, **options):
        return model.tokenizer.apply_chat_template(messages[:count], **options)["input_ids"]

    expected = [-100] * len(ids(4))
    for turn in (1, 3):
        span = slice(len(ids(turn, add_generation_prompt=True)), len(ids(turn + 1)) - 1)
        expected[span] = ids(4)[span]
    assert encoded(model, jsonl(CHATS[2:3])) == [(ids(4), expected)]
