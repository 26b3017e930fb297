"""The signs that a number or an object is quoted, or part of a remark or of unfinished working, and so no answer."""

import re

from panelrun.study.parsers import wording as w
from panelrun.study.parsers.wording import CLOSERS, NEGATION, OPENERS, OPERATOR, Wording, words

REACH = 200  # characters on each side of a mention, so that reading stays linear
SENTENCE_END = re.compile(
    r"(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)(?<!approx)(?<!\.)[.!?][*_\"'”)]{0,3}(?:\s++|\Z)|[。।۔]\s*+"
    r"|(?<![:,\s])(?<! is)(?<! or)(?<! not)(?<!:\*\*)[ \t\r]*+\n\s*+"
)
QUOTATION = re.compile(
    r"""(?m)^[ \t]*+>.*+()|```(?:[^`]|`(?!``))*+(```)?|(?<!\d)"[^"]*+(")?|“[^”]*+(”)?|「[^」]*+(」)?|«[^»]*+(»)?"""
    r"""|`[^`\n]*+(`)?|(?<![\w'])['‘](?:[^'\n]|(?<=\w)'(?=\w))*+(')?"""
    r"|<(?:reasoning|scratchpad|thoughts?)>(?:[^<]|<(?!/))*+(</\w{1,10}>)?"  # where it does not open the reply
)

_WORK = "essay response reply text passage summary article story paper code submission draft argument question prompt"
DESCRIBES_THE_WORK = Wording(  # starts a sentence
    rf"{OPENERS}(?:(?:the|this|that|your) (?:\w+ )?{words(_WORK)}|(?:it|this|that) (?:\w+ )?"
    + words("has had contains includes lists cites mentions uses")
    + ")"
)
BREAKS_OFF = Wording(  # ends the reply
    rf"(?:[=+×÷^]|\\(?:times|cdot|div)|(?<=[\d)] )[-*/x]|(?<=\d)[-/]|\d {words(OPERATOR)}|{words('equals')})"
    r"(?:[\s$(?_…]|\.\.\.|\\[)\]]){0,12}"
)
STARTS_WORKING = Wording(rf"{OPENERS}(?:first(?:ly)?[,:]|first (?:we|I)\b|step 1\b|to (?:start|begin)\b|so far\b)")
HAS_MORE_TO_DO = Wording(
    words("next now then")
    + ",? "
    + words("(?:we|I|you)_(?:need|must|have_to) (?:we_)?(?:add|subtract|multiply|divide)")
    + rf"|{words('and then so is are gives makes')}[\s:.…]{{0,6}}(?<!\w\.\s*)\Z"
)

# A score for one side of the work: "Clarity score: 7", "Rating (style): 7", "7 for clarity".
_WHOLE = words("the an? my its this your overall final total average so and it")
_SCORE = words("score rating grade")
NAMES_AN_ASPECT = Wording(
    rf"(?:\b(?!{_WHOLE})\p{{L}}+[*_]{{0,2}}[ _]{_SCORE}|{_SCORE} (?:for |on |\()[\w ]{{1,30}}\)?"
    rf"|{words('rate give score')} (?:the|its) \w+(?: an?| as)?|{words('for on')} \w+, I[\w' ]{{1,24}})"
    rf"[*_]{{0,2}}(?: is| of|:| ?[-–—=])?{OPENERS}"
)
IS_FOR_AN_ASPECT = Wording(rf"{CLOSERS}(?:for|on|in) (?!{_WHOLE})\p{{L}}")
LABELS = Wording(rf"\p{{L}}[*_)]{{0,2}}(?::| [-–—=] ){OPENERS}")

# Around a JSON object.
REFUSES = Wording(
    words(
        r"I(?:'m|_am)?_(?:\w+_)?(?:cannot|can't|can_not|won't|will_not|unable_to|not_able_to|refuse_to|decline_to)_"
        r"(?:\w+ly_)?(?:rate|score|grade|judge|evaluate|assess|review|classify|answer|help|assist|comply|do_th\w+|"
        r"(?:give|provide|assign)_(?:an?|any|the|one)) I_(?:must_)?(?:decline|refuse)(?=[.,;]) "
        r"(?:unable|impossible|not_possible|nothing)_to_(?:rate|score|grade|evaluate|assess) "
        r"please_(?:provide|share|send|paste)"
    )
)
SHOWS_A_FORM = Wording(  # but not "here it is in the requested format"
    r"(?<!\b(?:in|using|following|per|to|matching) (?:\w+ ){0,3})"
    + words("format schema template example placeholder")
    + "|"
    + words(
        r"(?:would|might|could)_(?:look|have) looks?_like something_like normally typically hypothetical\w* "
        "expected_(?:output|reply|response|json) (?:me|asked|told|instructed|supposed)_to"
    )
)
WITHHOLDS = Wording(rf"{NEGATION}(?: \w+){{0,3}} {OPENERS}")


def is_cited(text: str, start: int) -> bool:
    """Whether what starts here is given as another's words, or as an example."""
    before = text[max(start - REACH, 0) : start]
    if before in ("", "```json\n"):  # as in most replies
        return False
    return w.CITES.ends(before) or before.rpartition("\n")[2].lstrip().startswith(">")


def is_remarked_on(before: str, after: str) -> bool:
    """Whether the sentence around an object shows it as a form, a supposition or another's words."""
    lead = SENTENCE_END.split(before[-REACH:] + "{")[-1][:-1]
    rest = SENTENCE_END.split(after[:REACH].partition("\n")[0])[0]
    if SHOWS_A_FORM.within(lead) or SHOWS_A_FORM.within(rest) or WITHHOLDS.ends(lead):
        return True
    line = lead.rpartition("\n")[2]
    return w.SUPPOSES.within(line) or w.IS_DENIED.starts(rest) or w.QUALIFIES.starts(rest) or w.CITES.ends(rest)


def refuses(prose: str) -> bool:
    """In its own words: a judge may quote a refusal."""
    return REFUSES.within(QUOTATION.sub(lambda each: " " if each.lastindex else each[0], w.fold(prose)))
