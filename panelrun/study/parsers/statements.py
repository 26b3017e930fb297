"""Which of the answers that a reply mentions is the one that it gives. Where that is not clear, there is none."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

from panelrun.study.parsers import remarks
from panelrun.study.parsers import wording as w
from panelrun.study.parsers.remarks import QUOTATION, REACH, SENTENCE_END, is_cited
from panelrun.study.parsers.result import Mention, Unparseable, conflict

Kind = Literal["option", "quantity", "rating"]  # a rating is a number on a declared scale, and has no unit

_CLAUSE_END = re.compile(r"(?s).*(?:[;,](?!\s*+[\"“'])\s|\bbut\b|\bso\b)")
_NOT_GIVEN = Unparseable("no_match", "it mentions an answer, but does not clearly give it")


class _Stance(IntEnum):
    """How a reply means a mention. From IMPLIED up, it gives it as an answer."""

    QUOTED = 0  # or otherwise no claim of the reply's
    DENIED = 1
    DOUBTED = 2
    DISOWNED = 3  # it stands in a negation, a report or a condition
    PASSING = 4
    IMPLIED = 5  # The sum is 12.
    ALONE = 6  # B. Nitrogen
    STATED = 7  # Answer: B


_MERE_MENTIONS = (_Stance.DISOWNED, _Stance.PASSING)


class _Claim(NamedTuple):
    mention: Mention
    stance: _Stance
    sentence: int


def given_answer(text: str, mentions: Sequence[Mention], kind: Kind, *, last: bool = False) -> Mention | Unparseable:
    """With `last`, the study's rule is that the last mention counts, unless it is denied, doubted or quoted."""
    if not mentions:
        return _NOT_GIVEN
    if kind != "option" and remarks.BREAKS_OFF.ends(text[-REACH:]):
        return _NOT_GIVEN
    passage = _Passage(text, mentions, kind)
    if last:
        return mentions[-1] if passage.claim(len(mentions) - 1).stance >= _Stance.PASSING else _NOT_GIVEN
    claims = [passage.claim(at) for at in range(len(mentions))]
    chosen = passage.choose(claims)
    if isinstance(chosen, Unparseable):
        return chosen
    return passage.objection(chosen, claims) or chosen.mention._replace(is_implied=chosen.stance == _Stance.IMPLIED)


class _Passage:
    """A reply's folded text, with its sentences, quotations and mentions."""

    def __init__(self, text: str, mentions: Sequence[Mention], kind: Kind) -> None:
        self._text, self._mentions, self._kind = text, mentions, kind
        self._starts = [0, *(end.end() for end in SENTENCE_END.finditer(text) if end.end() < len(text))]

    def claim(self, at: int) -> _Claim:
        mention = self._mentions[at]
        sentence = bisect_right(self._starts, mention.start) - 1
        return _Claim(mention, self._stance(at, sentence), sentence)

    def choose(self, claims: list[_Claim]) -> _Claim | Unparseable:
        """A plainer way of giving an answer outranks the working that leads to it."""
        if not (given := [claim for claim in claims if claim.stance >= _Stance.IMPLIED]):
            return _NOT_GIVEN
        top = max(claim.stance for claim in given)
        best = next(claim for claim in given if claim.stance == top)
        if top > _Stance.IMPLIED:
            peers = [claim for claim in given if claim.stance > _Stance.IMPLIED]
            listed = {claim.mention.value for claim in peers[: peers.index(best)]}
            given = peers[peers.index(best) :] if len(listed) > 1 else peers  # it went through the options first
        elif self._kind != "option":
            given = self._conclusion(given) or _without_working(given, claims)
            best = given[0]
        other = next((claim for claim in given if claim.mention.value != best.mention.value), None)
        return self._conflict(best, other) if other else best

    def objection(self, chosen: _Claim, claims: list[_Claim]) -> Unparseable | None:
        text, mention = self._text, chosen.mention
        if chosen.stance == _Stance.IMPLIED and (w.DECLINES.within(text) or self._is_a_step(chosen)):
            return _NOT_GIVEN
        if self._kind != "option" and (score := next(self._other_scores(chosen, claims), None)):
            return self._conflict(chosen, score)
        if self._is_in_doubt(chosen) or w.RETRACTS.forward.search(text, mention.end):
            return _NOT_GIVEN
        later = [claim for claim in claims if claim.mention.start > mention.start]
        if any(claim.stance == _Stance.DENIED and claim.mention.value == mention.value for claim in later):
            return _NOT_GIVEN
        rivals = self._options_left(chosen, claims) if self._kind == "option" else self._numbers_left(chosen, later)
        other = next((claim for claim in rivals if claim.mention.value != mention.value), None)
        return self._conflict(chosen, other) if other else None

    def _is_a_step(self, chosen: _Claim) -> bool:
        before, _ = self._around(chosen.mention, chosen.sentence)
        is_first = remarks.STARTS_WORKING.starts(before) and not w.CONCLUDES.within(before)
        return self._kind != "option" and (is_first or remarks.HAS_MORE_TO_DO.within(self._text[chosen.mention.end :]))

    def _other_scores(self, chosen: _Claim, claims: list[_Claim]) -> Iterator[_Claim]:
        """Only a score for the whole outranks those for its aspects, as the parser does not know which was asked."""
        before, after = self._around(chosen.mention, chosen.sentence)
        is_rated = self._kind == "rating" or chosen.stance == _Stance.STATED
        aspect = remarks.NAMES_AN_ASPECT.ends(before) or (is_rated and remarks.IS_FOR_AN_ASPECT.starts(after))
        if not aspect and (self._kind != "rating" or chosen.stance > _Stance.IMPLIED):
            return
        for claim in claims:
            before, after = self._around(claim.mention, claim.sentence)
            is_score = w.ENDS.starts(after) or remarks.IS_FOR_AN_ASPECT.starts(after) or remarks.LABELS.ends(before)
            if is_score and claim.stance > _Stance.DENIED and claim.mention.value != chosen.mention.value:
                yield claim

    def _is_in_doubt(self, chosen: _Claim) -> bool:
        """An option such as "unsure" casts no doubt on itself, and a letter may stand for "cannot be determined"."""
        text, (start, end, *_) = self._text, chosen.mention
        is_letter = self._kind == "option" and end - start == 1 and text[start].isascii()
        for doubt in w.DOUBTS.forward.finditer(text, self._starts[chosen.sentence] * (chosen.stance == _Stance.STATED)):
            is_own = w.SPEAKS_OF_ITSELF.within(text[max(doubt.start() - 20, 0) : doubt.start()])
            explains = is_letter and chosen.stance > _Stance.IMPLIED and w.UNDECIDABLE.fills(doubt[0]) and not is_own
            if not explains and (doubt.start() < start or doubt.end() > end):
                return True
        return False

    def _conclusion(self, given: list[_Claim]) -> list[_Claim]:
        """Those after the last "so" or "therefore" of the last sentence."""
        turns = w.CONCLUDES.forward.finditer(self._text, self._starts[-1], given[-1].mention.start)
        start = max((turn.end() for turn in turns), default=len(self._text))
        return [claim for claim in given if claim.mention.start >= start]

    def _options_left(self, chosen: _Claim, claims: list[_Claim]) -> Iterator[_Claim]:
        """Any that is not ruled out, bar the working before a closing answer and a plain explanation after one."""
        is_stated, end = chosen.stance == _Stance.STATED, chosen.mention.end
        is_closing = is_stated or (chosen.stance == _Stance.ALONE and self._is_last_line(chosen.mention))
        explains = is_stated and not w.CONTRASTS.forward.search(self._text, end)
        for claim in (claim for claim in claims if claim.stance > _Stance.DENIED):
            if claim.mention.start < end:
                is_aside = is_closing and claim.stance != _Stance.IMPLIED
            else:
                is_later = explains and claim.sentence > chosen.sentence and claim.stance in _MERE_MENTIONS
                is_aside = is_later and w.IS_ENGLISH.within("".join(self._around(claim.mention, claim.sentence)))
            if not is_aside:
                yield claim

    def _numbers_left(self, chosen: _Claim, later: list[_Claim]) -> Iterator[_Claim]:
        """An explanation is full of numbers, so only some of those that follow stand against the answer."""
        later = [claim for claim in later if claim.stance > _Stance.DENIED]
        for claim in later[:1]:
            between = self._text[chosen.mention.end : claim.mention.start]
            if claim.sentence == chosen.sentence and w.JOINS.within(between):
                yield claim
        if given := [claim for claim in later if claim.stance >= _Stance.IMPLIED]:
            yield given[-1]
            later = later[later.index(given[-1]) :]
        yield from (claim for claim in later if claim.stance == _Stance.DOUBTED)
        if chosen.stance == _Stance.IMPLIED or self._kind == "rating":
            for claim in later:
                before, after = self._around(claim.mention, claim.sentence)
                if not w.CIRCUMSTANCE.ends(before) and (self._kind == "quantity" or w.ENDS.starts(after)):
                    yield claim

    def _conflict(self, *claims: _Claim) -> Unparseable:
        return conflict(*(self._text[each.start : each.end] for each in sorted(claim.mention for claim in claims)))

    def _around(self, mention: Mention, sentence: int) -> tuple[str, str]:
        start = max(self._starts[sentence], mention.start - REACH)
        return self._text[start : mention.start], self._text[mention.end : mention.end + REACH]

    def _stance(self, at: int, sentence: int) -> _Stance:
        mention = self._mentions[at]
        before, after = self._around(mention, sentence)
        clause = before[ended.end() :] if (ended := _CLAUSE_END.match(before)) else before
        is_part = self._kind != "option" and w.ITEMISES.ends(before)
        if is_part or self._is_quoted(mention) or is_cited(before, len(before)):
            return _Stance.QUOTED
        if w.DENIES.ends(before) or w.IS_DENIED.starts(after):
            return _Stance.DENIED
        is_hedged = w.HEDGES.within(before) or w.MODAL.within(clause) or w.IS_HEDGED.starts(after)
        if is_hedged or self._is_question(sentence) or w.QUALIFIES.starts(after):
            return _Stance.DOUBTED
        if (w.LISTS if self._kind == "option" else w.BOUNDS).ends(before):
            return _Stance.DOUBTED
        if w.NEGATES.within(clause) or w.REPORTS.within(clause) or w.ACCORDING_TO.within(before):
            return _Stance.DISOWNED
        # "If he has 5 and gets 3, he has 8" only restates the question.
        restates = self._kind != "option" and at and self._mentions[at - 1].start > self._starts[sentence]
        if w.SUPPOSES.within(clause if restates else before):
            return _Stance.DISOWNED
        return self._option_stance(before, after) if self._kind == "option" else self._number_stance(at, before, after)

    def _option_stance(self, before: str, after: str) -> _Stance:
        ends = w.ENDS.starts(after) or w.GOES_ON.starts(after)
        is_set_off = after[1:2].isupper() or after.startswith(('"', "”", "*"))
        if (w.STATES.ends(before) and (ends or is_set_off)) or w.IS_RIGHT.starts(after):
            return _Stance.STATED
        if _opens(before) and ends:
            return _Stance.ALONE
        is_described = ends and (w.DESCRIBES.ends(before) or w.INTRODUCES.ends(before))
        return _Stance.IMPLIED if is_described else _Stance.PASSING

    def _number_stance(self, at: int, before: str, after: str) -> _Stance:
        if w.IS_RIGHT.starts(after) and _opens(before):
            return _Stance.STATED
        is_remark = remarks.DESCRIBES_THE_WORK.starts(before)
        if w.IS_OPERAND.starts(after) or ((is_remark or self._kind == "rating") and w.COUNTS.starts(after)):
            return _Stance.PASSING
        if w.STATES.ends(before):
            return _Stance.STATED
        ends, is_quantity = w.ENDS.starts(after) or w.POINTS.starts(after), self._kind == "quantity"
        if not ends and (not is_quantity or w.ABOUT_THE_TASK.starts(after)):
            return _Stance.PASSING
        if is_remark and not (ends and w.EQUALS.ends(before)):
            return _Stance.PASSING
        if _opens(before) and (ends or w.UNIT.starts(after)):
            return _Stance.ALONE
        if w.EQUALS.ends(before):
            return _Stance.IMPLIED
        is_subject = not before and len(self._mentions) == 1 and not w.NEGATES.within(after)
        in_prose = (is_subject or w.ANY_WORD.ends(before)) and w.IS_ENGLISH.within(before + after[:40])
        if not (is_quantity and in_prose) or w.OPERAND.ends(before) or w.SPEAKS_OF_ITSELF.within(before):
            return _Stance.PASSING
        return _Stance.PASSING if w.CIRCUMSTANCE.ends(before) and len(self._mentions) > 1 else _Stance.IMPLIED

    def _is_question(self, sentence: int) -> bool:
        end = self._starts[sentence + 1] if sentence + 1 < len(self._starts) else len(self._text)
        return "?" in self._text[max(self._starts[sentence], end - REACH) : end].rstrip()[-4:]

    def _is_last_line(self, mention: Mention) -> bool:
        before = self._text[max(mention.start - REACH, 0) : mention.start]
        return w.OPENS.fills(before.rpartition("\n")[2]) and not any(map(str.isalnum, self._text[mention.end :]))

    @cached_property
    def _quotations(self) -> list[tuple[int, int]]:
        """Marks around the whole reply quote no one."""
        whole = len(self._text.strip().rstrip("."))
        return [each.span() for each in QUOTATION.finditer(self._text) if each.lastindex and len(each[0]) < whole]

    def _is_quoted(self, mention: Mention) -> bool:
        """One that opens its quotation is judged by the words outside, as in: The answer is "B. Nitrogen"."""
        at = bisect_right(self._quotations, (mention.start, 0)) - 1
        start, end = self._quotations[at] if at >= 0 else (0, 0)
        if mention.start >= end:
            return False
        return mention.start - start > REACH or not w.OPENS.fills(self._text[start : mention.start])


def _without_working(given: list[_Claim], claims: list[_Claim]) -> list[_Claim]:
    """A result that is used again on the way to a new one is only a step."""
    result = given[-1].mention
    earlier = {claim.mention.value: claim for claim in claims if claim.mention.start < result.start}
    if result.value in earlier:  # as when a sum is checked by working backwards
        return given
    used = {value: claim.sentence for value, claim in earlier.items() if claim.stance in _MERE_MENTIONS}
    return [claim for claim in given if used.get(claim.mention.value, -1) <= claim.sentence]


def _opens(before: str) -> bool:
    """Its sentence, or its line after one that ends in a colon."""
    return w.OPENS.fills(before) or ("\n" in before and w.OPENS.fills(before.rpartition("\n")[2]))
