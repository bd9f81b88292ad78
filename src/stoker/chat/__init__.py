"""Between text and tokens: the tokenizer, chat templates, and an answer as it streams."""
