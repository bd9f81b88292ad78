"""The request fields that would change the answer, and that Stoker cannot honour.

They come from the lists of OpenAI's and Anthropic's SDKs, llama-server, vLLM and Ollama. Each maps to its neutral
values, and any other value gets a 400 that names the field. A field that only tunes one of these, such as
`mirostat_tau`, changes nothing alone, so it is ignored like any unknown field.
"""

from stoker.server.body import AtMost, Unsupported

SAMPLERS: Unsupported = {
    # llama-server and Ollama
    "adaptive_target": AtMost(-1e-9),
    "dry_multiplier": [0],
    "dynatemp_range": AtMost(0),
    "min_keep": [0, 1],
    "mirostat": [0],
    "n_indent": [0],
    "penalize_newline": [True],
    "samplers": [],
    "t_max_predict_ms": AtMost(0),
    "tfs_z": [1],
    "top_n_sigma": AtMost(0),
    "typical_p": [1],
    "xtc_probability": [0],
    # vLLM
    "allowed_token_ids": [],
    "bad_words": [[]],
    "logits_processors": [[]],
    "repetition_detection": [],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    "watermarking": [False],
}

EVERY_API: Unsupported = SAMPLERS | {
    # llama-server
    "grammar_lazy": [False],
    "lora": [[]],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "preserved_tokens": [[]],
    "response_fields": [[]],
    "return_tokens": [False],
    # vLLM
    "best_of": [1],
    "ec_transfer_params": [{}],
    "guided_whitespace_pattern": [],
    "kv_transfer_params": [{}],
    "logprob_token_ids": [],
    "prompt_logprobs": [],
    "return_prompt_text": [False],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "structural_tag": [],
    "truncate_prompt_tokens": [],
    # Ollama
    "shift": [False],
    "truncate": [False],
}

COMPLETIONS: Unsupported = EVERY_API | {
    # vLLM
    "add_special_tokens": [True],
    "prompt_embeds": [],
    # Ollama, whose own endpoint puts the prompt in a template
    "context": [[]],
    "images": [[]],
    "raw": [True],
    "system": [""],
    "template": [""],
}

# Editor plug-ins send these four with every request, so `/infill` honours them.
_OF_PLUG_INS = "n_indent", "t_max_predict_ms", "samplers", "response_fields"
INFILL: Unsupported = {name: neutral for name, neutral in EVERY_API.items() if name not in _OF_PLUG_INS} | {
    "logprobs": [False, 0],
    "n": [1],
    "n_cmpl": [1],
}

_EVERY_CHAT_API: Unsupported = EVERY_API | {
    # llama-server
    "generation_prompt": [],
    "parse_tool_calls": [True],
    "reasoning_format": ["auto", "deepseek"],
    # vLLM
    "add_special_tokens": [False],
    "chat_template": [],
    "echo": [False],
    "include_reasoning": [True],
}

CHAT_COMPLETIONS: Unsupported = _EVERY_CHAT_API | {
    "audio": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "web_search_options": [],
}

# Fields that only Chat Completions supports, and that clients may try in the two other chat APIs.
_CHAT_COMPLETIONS_ONLY: Unsupported = {
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "documents": [[]],
    "logprobs": [False],
    "n": [1],
    "n_cmpl": [1],
    "top_logprobs": [0],
}

RESPONSES: Unsupported = {
    **_EVERY_CHAT_API,
    **_CHAT_COMPLETIONS_ONLY,
    "background": [False],
    "context_management": [[]],
    "conversation": [],
    "moderation": [],
    "prompt": [],
    "truncation": ["disabled"],
    # vLLM
    "enable_response_messages": [False],
    "previous_input_messages": [[]],
}

# These also apply to counting tokens.
MESSAGES_PROMPT: Unsupported = {"container": [], "mcp_servers": [[]], "thread": []}

MESSAGES: Unsupported = {
    **_EVERY_CHAT_API,
    **_CHAT_COMPLETIONS_ONLY,
    **MESSAGES_PROMPT,
    "compaction": [],
    "resumption": [{"type": "disabled"}],
    "server_timeout_minutes": [],
    # Other servers' names for `max_tokens` and `thinking`, which this API's reply depends on
    "enable_thinking": [False],
    "max_completion_tokens": [],
    "n_predict": [],
    "num_predict": [],
    "reasoning": [],
    "reasoning_effort": ["none"],
    "think": [False],
}
