"""What a table does with a reply that is not usable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import isclose
from typing import Any, Literal

from panelrun.analysis.design.made_up import draw
from panelrun.analysis.design.replies import UNANSWERED, UNUSABLE, Replies, Rows
from panelrun.analysis.tables.selection import Selection
from panelrun.readings import NEVER_ANSWERED, NON_ANSWERS

_SOME = f"{draw('lost')} % 3 = 0"
_TOGETHER = (("item_id", "model"), ("item_id",))
_THINNINGS = 16
_ONE_WAY = 0.4  # the net change, as a share of all changes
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
    together: tuple[str, ...] = ()  # with such a call go all that share these columns, as a sum or vote needs all
    is_sure: bool = True  # false if these replies gave the table too little to work on

    @property
    def missing(self) -> str:
        """SQL for the calls that have no value."""
        return UNUSABLE if self.kind == "missing" else UNANSWERED


def treatment_of(
    complete: Replies, rows: Selection, value: str, labels: Sequence[str], stages: Sequence[str], *, is_asked: bool
) -> Treatment:
    """`is_asked` if the estimate lets its table give non-answers a value."""
    whole = complete.values(rows, value)
    is_sure = len(whole) > 1
    answered = complete.failing(_SOME, NON_ANSWERS)
    plain = replace(complete, scoring_non_answers=False)
    ruled = [stage for stage in stages if any(score.unusable for score in complete.base.scores[stage].values())]
    is_scored = any(
        complete.failing(some, NON_ANSWERS, [stage]).values(rows, value)
        != plain.failing(some, NON_ANSWERS, [stage]).values(rows, value)
        for stage in ruled
        for some in (_SOME, "true")
    )

    def values(replies: Replies) -> Rows:
        return replies.values(rows, value)

    lossy, thinned = values(plain.failing(_SOME, _LOST)), values(plain.without(_SOME))
    leaks, is_mendable = _changed(lossy, thinned), True
    depths = {stage: len(complete.base.study.upstream(complete.base.study.stages[stage])) for stage in stages}
    for depth in set(depths.values()):
        # With no usable reply at all, any value that is left is a non-answer's, unless a file brought it.
        level = [stage for stage in stages if depths[stage] == depth]
        lost, absent = values(plain.failing("true", _LOST, level)), values(plain.without("true", level))
        leaks |= bool(lost - whole or lost - absent)
        is_mendable &= not absent - whole
    about_calls = leaks and len(values(answered)) > 1
    if about_calls and answered.values(rows, value, labels) == answered.blank().values(rows, value, labels):
        is_asked = True
    is_counted = is_scored or is_asked

    def drifts(lose: Callable[[Replies, str], Replies], together: Sequence[str] = ()) -> bool:
        starts = [answered, plain] if is_counted else [plain]
        return any(_drifts(start, lose, together, rows, value, labels) for start in starts)

    leaks = leaks or drifts(lambda replies, some: replies.failing(some, NEVER_ANSWERED))
    together: tuple[str, ...] = ()
    if leaks and drifts(Replies.without):
        together = next((each for each in _TOGETHER if is_counted and not drifts(Replies.without, each)), ())
        is_mendable &= bool(together)
    kind: Literal["missing", "scored", "counted"] = "counted" if is_asked and leaks else "missing"
    return Treatment("scored" if is_scored else kind, leaks, is_mendable, together, is_sure)


def _changed(first: Rows, second: Rows) -> bool:
    """Rows that merely come or go, as behind `HAVING count(*) >= 5`, are no change of value."""
    return bool(first - second and second - first)


def _drifts(
    start: Replies,
    lose: Callable[[Replies, str], Replies],
    together: Sequence[str],
    rows: Selection,
    value: str,
    labels: Sequence[str],
) -> bool:
    """Whether losing calls moves values one way each time, as it does a sum, a maximum or a vote, but no mean."""

    def totals(replies: Replies) -> dict[tuple[Any, ...], tuple[int, float]]:
        found: dict[tuple[Any, ...], tuple[int, float]] = {}
        for (number, *key), times in replies.values(rows, value, labels).items():
            count, total = found.get(tuple(key), (0, 0.0))
            found[tuple(key)] = count + times, total + (0 if isinstance(number, str) else float(number)) * times
        return found

    before, nets, gross = totals(start), list[float](), 0.0
    for salt in range(_THINNINGS):
        thinned = lose(start, f"{draw(salt, ', '.join(together) or 'trial')} % 5 = 0")
        pairs = ((before.get(key, (0, 0.0)), now) for key, now in totals(thinned).items())
        changes = [now - then for (n, then), (m, now) in pairs if n == m and not isclose(now, then, abs_tol=1e-9)]
        nets += [sum(changes)] * bool(changes)
        gross += sum(map(abs, changes))
        if 2 * len(nets) < salt - 1 or len({net > 0 for net in nets}) > 1 or abs(sum(nets)) < _ONE_WAY * gross:
            return False
    return True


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
