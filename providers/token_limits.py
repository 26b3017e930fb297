"""What a call counts for against a provider's limits on tokens a minute."""

from panelrun.providers.presets import quirks
from panelrun.providers.wire import Route, Usage

GUESSED_OUTPUT_TOKENS = 500  # until a model has replied


def limited_tokens(route: Route, usage: Usage, max_tokens: int) -> tuple[int, int]:
    """The input and the output that are charged. A limit on all tokens is charged their sum."""
    preset = quirks(route)
    counted_input = usage.input - usage.cache_read * preset.limit_spares_cache_reads
    has_output_limit = route.account_limits.output_tpm or route.model_limits.output_tpm
    if route.counts_max_tokens:
        takes_larger = preset.limit_takes_larger and not has_output_limit
        return counted_input, max(max_tokens - counted_input, 0) if takes_larger else max_tokens
    return counted_input, 0 if preset.limit_spares_output and not has_output_limit else usage.output
