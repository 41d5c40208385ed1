"""Write chats.jsonl and chats-eval.jsonl, which teach a model four facts about fp8fn.

    python examples/make_chats.py

The second file asks in words that the first does not have.
"""

import json
from pathlib import Path

ANSWERS = {
    "what fp8fn is": "fp8fn is FP8 training for PyTorch as pure functions.",
    "where fp8fn keeps its scales": "In a pytree that you pass in and get back.",
    "which recipe fp8fn uses by default": "The default recipe is rowwise.",
    "how to resume an fp8fn run": "Run fp8fn train with --resume and --out.",
}
QUESTIONS = {
    "chats.jsonl": (
        *("Tell me {}.", "Do you know {}?", "Please explain {}.", "I wonder {}."),
        *("Can you say {}?", "Remind me {}.", "I need to know {}.", "Describe {}."),
        *("In one line, say {}.", "I forgot {}."),
    ),
    "chats-eval.jsonl": ("Could you tell me {}?", "I would like to learn {}."),
}


def main() -> None:
    for name, questions in QUESTIONS.items():
        chats = (
            [
                {"role": "user", "content": question.format(topic)},
                {"role": "assistant", "content": answer},
            ]
            for question in questions
            for topic, answer in ANSWERS.items()
        )
        lines = (json.dumps({"messages": chat}) + "\n" for chat in chats)
        Path(__file__).with_name(name).write_text("".join(lines))


if __name__ == "__main__":
    main()
