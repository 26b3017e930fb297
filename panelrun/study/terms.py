"""Whether an estimate of several terms can have the `term` that a decision names, as far as is known before data."""

import re
from collections.abc import Callable

from panelrun.errors import suggest
from panelrun.study import estimate_schema as schema

Levels = Callable[[str], set[str] | None]  # every value that a column can have, if the design tells

_OF_EVERY_FIT = ("Intercept", "residual variance", "REML criterion", "deviance", "log-likelihood", "model")
_PART = re.compile(r"(?P<variable>[^:\[]+)(?:\[(?P<against>T\.)?(?P<level>.*?)\](?=:|$))?")
_SPELLING = "write `x` for a covariate, `factor[T.level]`, `test(factor)`, `var(group)` or `Intercept`"


def term_problem(term: str, estimate: schema.Estimate, levels: Levels) -> str | None:
    if isinstance(estimate, schema.MixedModel):
        return None if term in _OF_EVERY_FIT else _in_formula(term, estimate, levels)
    if isinstance(estimate, schema.PairwiseAlpha | schema.Concordance) and " & " not in term:
        means = ["mean", *["within", "between"] * bool(getattr(estimate, "attribute", None))]
        return None if term in means else suggest(term, [*means, "A & B"])
    if isinstance(estimate, schema.PairedDifference) and estimate.levels is None:
        return _between_levels(term, levels(estimate.group))
    return None


def _between_levels(term: str, known: set[str] | None) -> str | None:
    # Numbers sort as numbers in one table and as text in another.
    if not known or any(not level[:1].isalpha() for level in known):
        return None if " - " in term else "name two levels, as in `a - b`"
    terms = [f"{first} - {second}" for first, second in schema.level_pairs(sorted(known))]
    return None if term in terms else suggest(term, terms)


def _in_formula(term: str, model: schema.MixedModel, levels: Levels) -> str | None:
    right_side = re.sub(r"[`\s]", "", model.formula.partition("~")[2])
    whole = re.fullmatch(r"(?:test|var)\((.+)\)", term)
    for part in _PART.finditer(whole[1] if whole else term):
        variable = part["variable"]
        if not re.search(rf"(?<![\w.]){re.escape(variable.replace(' ', ''))}(?![\w.(])", right_side):
            return f"its formula has no {variable!r}; {_SPELLING}"
        known = None if whole else levels(variable)
        # Numbers and booleans may be covariates, and are spelt in several ways.
        if not known or any(not level[:1].isalpha() or level in ("true", "false") for level in known):
            continue
        reference, level = str(model.reference.get(variable, min(known))), part["level"]
        may_lack_reference = ":" in term or re.search(r"(^|\+)0(\+|$)|-1", right_side)
        if level in known and (level != reference if part["against"] else may_lack_reference):
            continue
        choices = [f"{variable}[T.{other}]" for other in sorted(known - {reference})[:12]] + [f"test({variable})"]
        return f"{variable} is a factor whose reference level is {reference!r}; choose from {', '.join(choices)}"
    return None
