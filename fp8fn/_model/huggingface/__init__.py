"""All that conversion knows of transformers and PEFT. Neither is imported until it is met."""
