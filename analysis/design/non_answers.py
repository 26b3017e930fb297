"""What a table does with a reply that is not usable."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from panelrun.analysis.design.replies import UNANSWERED, UNUSABLE, Replies, Rows
from panelrun.analysis.selection import Selection
from panelrun.analysis.stage_columns import lineage
from panelrun.readings import NEVER_ANSWERED, NON_ANSWERS

_SOME = "hash(trial, 'lost') % 3 = 0"
_LOST = (*NON_ANSWERS, *NEVER_ANSWERED)


@dataclass(frozen=True)
class Treatment:
    """How an estimate takes non-answers.

    - missing: they have no value.
    - scored: a score's `unusable` gives them one.
    - counted: the value is about calls and not answers, as a refusal rate is, or the estimate asks for this.
    """

    kind: Literal["missing", "scored", "counted"] = "missing"
    leaks: bool = False  # the table gives a value to a call that should have none
    is_mendable: bool = True  # it does not once such calls are taken out
    is_sure: bool = True  # false if these replies gave the table too little to work on

    @property
    def missing(self) -> str:
        """SQL for the calls that have no value."""
        return UNUSABLE if self.kind == "missing" else UNANSWERED


def treatment_of(complete: Replies, rows: Selection, value: str, stages: Sequence[str]) -> Treatment:
    whole = complete.values(rows, value)
    is_sure = len(whole) > 1
    answered = complete.failing(_SOME, NON_ANSWERS)
    plain = replace(complete, scoring_non_answers=False)
    has_rule = any(score.unusable for stage in stages for score in complete.base.scores[stage].values())
    is_scored = has_rule and answered.values(rows, value) != plain.failing(_SOME, NON_ANSWERS).values(rows, value)
    kind: Literal["missing", "scored"] = "scored" if is_scored else "missing"

    def values(replies: Replies) -> Rows:
        return replies.values(rows, value)

    lossy, thinned = values(plain.failing(_SOME, _LOST)), values(plain.without(_SOME))
    leaks, is_mendable = _changed(lossy, thinned), True
    depths = {stage: len(lineage(complete.base.study, complete.base.study.stages[stage])) for stage in stages}
    for depth in set(depths.values()):
        # With no usable reply at all, any value that is left is a non-answer's, unless a file brought it.
        level = [stage for stage in stages if depths[stage] == depth]
        lost, absent = values(plain.failing("true", _LOST, level)), values(plain.without("true", level))
        leaks |= bool(lost - whole or lost - absent)
        is_mendable &= not absent - whole
    if leaks and len(about_calls := values(answered)) > 1 and about_calls == values(answered.blank()):
        return Treatment("counted", is_sure=is_sure)
    if thinned - whole and _is_a_total(plain, rows, value, stages):
        leaks, is_mendable = True, False
    return Treatment(kind, leaks, is_mendable, is_sure)


def _changed(first: Rows, second: Rows) -> bool:
    """Rows that merely come or go, as behind `HAVING count(*) >= 5`, are no change of value."""
    return bool(first - second and second - first)


def _is_a_total(complete: Replies, rows: Selection, value: str, stages: Sequence[str]) -> bool:
    """A sum or count of answers takes each non-answer for a zero. Even if all answers are alike, it follows their
    number, downwards and upwards."""
    parents = {complete.base.study.stages[stage].parent for stage in stages}
    for draw in range(3):
        alike = complete.answering("true", draw, alike=True)
        whole = set(alike.values(rows, value))
        if set(alike.without(_SOME).values(rows, value)) - whole:
            twice = set(alike.doubled(set(stages) - parents).values(rows, value))
            if twice - whole and whole - twice:
                return True
    return False


def has_a_row_for_each_reply(complete: Replies, rows: Selection, value: str, labels: Sequence[str]) -> bool:
    """Then each non-answer is one missing value, with labels that the design fixes. An average hides them."""
    whole = complete.values(rows, value, labels)
    parts = complete.without(_SOME).values(rows, value, labels)
    parts += complete.without(f"NOT {_SOME}").values(rows, value, labels)
    return not parts - whole and complete.count(rows, labels) == complete.answering("true", 1).count(rows, labels)


def leaks_here(replies: Replies, rows: Selection, value: str, treatment: Treatment) -> bool:
    """Whether the text or status of these very non-answers gave a value, which made-up ones may not show."""
    silent = replies.failing(treatment.missing, ["not_sent"])
    return bool(replies.values(rows, value) - silent.values(rows, value))
