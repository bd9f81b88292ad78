"""Converts between chats and tokens: the tokenizer, chat templates, grammars, and the parsing of answers."""
