"""The likely cause of a failed call, in one sentence with the fix. Light enough to import anywhere."""

_BY_STATUS = {
    "truncated": "The reply reached the token limit. Raise max_tokens, or ask for a shorter answer.",
    "refused": "The model, or its provider's filter, declined to answer. Read the prompts that it declined.",
    "empty": "The model ended its turn without any text.",
    "failed": "No reply came from the provider. This says nothing about the model; check the endpoint.",
    "unavailable": "The provider rejected the model's id or one of its settings.",
    "not_sent": "The run ended before these calls were sent.",
    "unparseable": "The reply does not have the form that the parser expects. Compare an example with the prompt.",
}
_SPENT_ON_REASONING = "Reasoning used up the token limit before the answer. Raise max_tokens or lower reasoning."
_BY_REASON = {
    "wrong_line_count": "The model wrote more or fewer lines than asked, most often prose around its answer. "
    "Ask for the answer alone, or parse with a rule that allows for the prose.",
    "no_match": "The reply is not in the form that the parser expects. If an example looks like a fair answer, "
    "the parser is stricter than the prompt.",
    "conflicting_answers": "The reply gives two different answers. Ask for exactly one.",
    "ambiguous_reasoning": "The reply holds a mark such as </think>, which may end reasoning or be a quotation. If the "
    'model starts every reply with reasoning, say `inline_reasoning: {until: "</think>"}`; if it never does, `none`.',
    "no_marker": "The reply lacks the marker or the box that the parser looks for. Ask for it in the prompt.",
    "no_logprobs": "The server sent no log-probabilities, though they were asked for. Use a model or server that has "
    "them, or remove the `logprobs` setting.",
    "answer_may_go_on": "The reply was cut where its answer could have gone on, as 1 may to 10. Raise max_tokens, or "
    "if every answer is one token for this model, add `one_token: true` beside the parser.",
    "no_json": "The reply holds no JSON object. Ask for JSON alone, or set json_schema.",
    "invalid_json": "The reply's JSON is malformed. Set json_schema where the provider has it.",
    "missing_field": "The reply leaves out a field. Check that the prompt and the parser name it alike.",
    "null_field": "The model gave null where a value is required. If that is a fair answer, allow it in the parser.",
    "invalid_value": "A value is not of the declared type. Show the form that you want in the prompt.",
    "out_of_range": "A value lies outside the declared range. Check that the prompt states the same scale.",
    "no_code": "The reply holds no code in the expected language. Ask for a fenced code block.",
    "no_labels": "The reply names none of the labels. Say in the prompt what to answer when none applies.",
    "unknown_label": "The model used a label that is not declared. List the labels in the prompt, or add a synonym.",
    "regex_timeout": "The study's pattern took too long on this reply. The fault is the pattern's, not the model's.",
    "parser_raised": "The study's parser raised an error. The fault is the parser's, not the model's.",
    "invalid_parser_result": "The study's parser returned something other than fields. The fault is the parser's.",
    "protocol_raised": "The study's protocol raised an error. The fault is the protocol's, not the model's.",
    "invalid_protocol_result": "The study's protocol returned neither a message nor fields. The fault is its own.",
    "max_turns": "The dialogue had not ended after max_turns replies. Raise it, or let the protocol ask for an answer.",
    "no_prompt": "Nothing was sent, as the prompt cannot be made from the earlier stage's reply. Allow for a missing "
    "value with {% if parent.FIELD %}, or make that stage's parser require it.",
    "failed_elsewhere": "The imported file marks this call as failed.",
    "invalid_unicode": "The reply is not valid Unicode, which points to the server or its tokenizer.",
    "timeout": "No whole reply came in time. Raise the endpoint's timeout, or lower its concurrency.",
    "reply_too_large": "The reply was larger than any real one. Check the endpoint and max_tokens.",
    "prompt_cut": "The server counted too few tokens, so it probably cut the prompt and answered the rest. Raise its "
    "context window (Ollama's num_ctx), or shorten the prompt.",
    "price_too_low": "No host of the router is as cheap as the model's price. Raise its `price`.",
    "request_too_large": "The prompt is larger than the model or the account's limit allows.",
    "setting_rejected": "The provider does not accept one of the settings for this model. The detail names it.",
}


def likely_cause(
    status: str, reason: str | None = None, reasoning_tokens: int | None = None, output_tokens: int | None = None
) -> str:
    """The token counts may be one call's, or sums over calls that failed alike."""
    mostly_reasoning = bool(reasoning_tokens) and 2 * (reasoning_tokens or 0) >= (output_tokens or 0)
    if status in ("truncated", "empty") and mostly_reasoning:
        return _SPENT_ON_REASONING
    return _BY_REASON.get(reason or "") or _BY_STATUS[status]
