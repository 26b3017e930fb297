"""Finding the numbers in a reply, in digits of any script, in English words or in Chinese characters."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from panelrun.study.parsers import wording as w
from panelrun.study.parsers.result import Mention, Notation, Unparseable, excerpt
from panelrun.study.parsers.schema import NumberSpec

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: at for at, word in enumerate(_SMALL.split())} | {
    word: 20 + 10 * at for at, word in enumerate(_TENS.split())
}
_TO_99 = f"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{'|'.join(_SMALL.split()[1:10])}))?|{'|'.join(_SMALL.split())})"
_TO_999 = f"{_TO_99}(?: hundred(?:(?: and)? {_TO_99})?)?"
_IN_WORDS = f"{_TO_999}(?: thousand(?:,?(?: and)? {_TO_999})?)?"
_HAN = "[一二三四五六七八九]"
_TEX_THOUSANDS = r",\\!|\\,"
_DIGITS = (
    r"(?:\d|\.(?=\d)(?<![\w.]\.))"
    rf"(?:\d|(?:[.,']|\{{,\}})(?=\d)|(?: |{_TEX_THOUSANDS})(?=\d{{3}}(?!\d)))*+(?:e[-+]?\d++)?"
)
_MARKUP = r"(?:[ *$}]|\\[,;! )]|\\(?:text|mathrm)\{){0,6}"  # between a number and a word or sign that belongs to it
_NUMBER = w.Wording(
    rf"(?<!{w.LETTER}|\d|\w_|{w.LETTER}-)"
    r"(?P<sign>(?<![\w)%] ?)[-+–]|(?<=\w )[-–](?<!\d .)|(?<=[={] ?)- |(?:minus|negative) (?<!\d \w+ ))?"
    rf"(?:(?:\\?\p{{Sc}}) ?(?P<sign>-)?)?"
    rf"(?:\\[dt]?frac\{{(?P<digits>\d++)\}}\{{(?P<under>\d++)\}}"
    rf"|(?:(?P<digits>{_DIGITS})(?: ?(?P<part>[¼-¾⅐-⅞]))?|(?P<part>[¼-¾⅐-⅞])|(?P<words>{_IN_WORDS})(?!{w.LETTER})"
    rf"|(?<!\p{{Han}})(?P<han>(?:{_HAN}?十)?{_HAN}|{_HAN}?十|[零〇])(?!\p{{Han}}))"
    rf"(?:\*{{0,2}}(?: ?/ ?|(?: points?| stars?)? \(?out of )(?P<scale>{_DIGITS}|five|ten)"
    rf"|(?P<percent>{_MARKUP}(?:\\?%|(?<= )per ?cent(?! of)))|\^(?:\\circ|\{{\\circ\}}))?)"
)
_UNITS = "[kmc]?[gmlL]|[CF]|lbs?|oz|ft|in|mi|[mk]ph|hrs?|min|sec|ms|[ap]m|[AP]M|k?Hz|k[WJB]|[MGT]B|pts|yrs|USD|EUR"
# These make it another number than its digits say, or part of something else.
_ALTERS = w.Wording(
    r"[-–~:/_]\d|[\^²³¹⁰-⁹₀-₉‰π√]|\+(?! ?[\d(])|(?:\.|, ?)\\(?:overline|bar|dot|infty)"
    r"| ?\\(?!text|math|mbox|times|cdot|div|q?quad|degree|right|end)[a-z]"  # any other command of LaTeX
    r"|(?-i: ?[-+×·] ?(?:[b-z]\b|\\[a-z]|[π√])|(?: ?[*/] ?|\(| )[xyz]\b(?! ?[\d($\\]))"  # a term of algebra
    rf"|(?-i:(?!(?:{_UNITS})\b)[a-zA-Z]{{1,3}}| [MB]| ?BCE?)\b|\p{{L}}+\d|(?:-|{_MARKUP})"
    + w.words(
        r"k hundreds? thousands? lakhs? crores? mil \w{0,4}[mb]ill?i[oóõa]\w* trillions? [bm]n dozens? тыс\w* млн "
        "grand(?!_\\w) mio mrd mila mille tausend ribu juta ألف آلاف مليون हजार हज़ार लाख करोड़ pi factorial "
        "and_an?_(?:half|third|quarter) halves half thirds? quarters fourths? fifths? tenths? point_\\w+(?<!scale) "
        "st nd rd th",
        "[十百千万萬亿億만천억]",
    )
)
_INSIDE = w.Wording(
    r"(?:[\^/√<>≤≥≈~±≠]|[!<>]=|\w_|-\(|\A- |\\(?:sqrt|[dt]?frac|approx|[lg]eq?|pm)|\}(?=\{)|\d:(?! ))"
    r"(?<!</?\w+>)[ {(]{0,2}"
)
_OPENS_PAIR = w.Wording(r"(?:(?<!\\)[(\[\]⟨]|\\\{|\\langle|\\lbrace) ?")
_CLOSES_PAIR = w.Wording(r" ?(?:\\right ?)?(?:[)\]\[⟩]|\\\}|\\rangle|\\rbrace)")
_COMPOUND = w.Wording(rf"-{w.LETTER}")
_LIST_MARKER = re.compile(r"(?m)^[ \t*#]*+(\d{1,2})[.)][ *]++\S")
_ENDS = r"\d{1,3} ?(?:to|-|–) ?(?P<top>\d{1,3})"
_SCALE = w.Wording(
    rf"\b(?:on )?(?:an?|the) (?:scale (?:of|from) {_ENDS}|(?:{_ENDS}|(?P<top>\d{{1,3}})-point) scale)"
    rf"|\((?:{_ENDS}|out of (?P<top>\d{{1,3}}))\)(?=[*]{{0,2}}:)"
)


def without_scale(text: str, spec: NumberSpec) -> str | Unparseable:
    """The ends of a scale that the reply repeats are no answers. Every place in the text stays where it is."""
    if "scale" not in text and "):" not in text:
        return text
    for scale in _SCALE.forward.finditer(text):
        is_count = "point" in scale[0] and spec.min is not None and spec.max == spec.min + int(scale["top"]) - 1
        is_used = scale[0].lower().startswith(("on ", "("))
        if is_used and spec.max not in (None, int(scale["top"])) and not is_count:
            return Unparseable("invalid_value", f"{excerpt(scale[0])} is not the study's scale")
    return _SCALE.forward.sub(lambda scale: "_" * len(scale[0]), text)


def numbers_in(text: str, spec: NumberSpec, notation: Notation, read: Callable[[str], Any]) -> Iterator[Mention]:
    markers = {marker.start(1): marker[1] for marker in _LIST_MARKER.finditer(text)}
    is_list = "1" in markers.values()
    for found in _NUMBER.forward.finditer(text):
        start, end = found.span()
        before, after = text[max(start - 20, 0) : start], text[end : end + 30]
        if (is_list and start in markers) or w.NUMBERS_A_PART.ends(before) or _COMPOUND.starts(after):
            continue
        if (found["words"] or "").lower() == "one" and not _is_a_number(before, after):
            continue
        recurs = "." in found[0] and after.startswith(("...", "…"))
        is_pair = re.search(r"\d,\d", found[0]) and _OPENS_PAIR.ends(before) and _CLOSES_PAIR.starts(after)  # (2,300)
        is_altered = recurs or is_pair or _ALTERS.starts(after) or _INSIDE.ends(before)
        value = None if is_altered else _value(found.groupdict(), spec, notation)
        if value is None:
            yield Mention(start, end, Unparseable("invalid_value", f"{excerpt(found[0])} is not one plain number here"))
        else:
            yield Mention(start, end, read(f"{-value if (found['sign'] or '+') != '+' else value:f}"))


def _is_a_number(before: str, after: str) -> bool:
    """Of the word "one", which is more often a pronoun."""
    if w.ENDS.starts(after):
        return w.OPENS.fills(before) or w.STATES.ends(before) or w.EQUALS.ends(before)
    return after.startswith(" or ") or before.endswith(" or ")


def _from_words(words: str) -> int:
    thousands = rest = 0
    for word in re.split("[-, ]", words.casefold()):
        if word == "thousand":
            thousands, rest = rest, 0
        else:
            rest = rest * 100 if word == "hundred" else rest + _WORDS.get(word, 0)
    return thousands * 1000 + rest


def _value(found: dict[str, Any], spec: NumberSpec, notation: Notation) -> Decimal | None:
    """None where people would read it in different ways, as they do 8/10 and 42% with no scale to go by."""
    if found["words"]:
        value: Decimal | None = Decimal(_from_words(found["words"]))
    elif found["han"]:
        tens, ten, ones = found["han"].rpartition("十")
        value = Decimal(10 * unicodedata.numeric(tens or "一") * bool(ten) + unicodedata.numeric(ones or "零"))
    else:
        value = notation.exact(re.sub(_TEX_THOUSANDS, "", found["digits"] or "0").replace("{,}", ","))
    if value is None:
        return None
    if found["part"]:
        value += Decimal(repr(unicodedata.numeric(found["part"])))
    if found["percent"]:
        return value if spec.percent or spec.max == 100 else value / 100 if spec.max == 1 else None
    if under := found["under"] or found["scale"]:
        divisor = notation.exact(str(_WORDS.get(under.lower(), under)))
        if found["scale"] and spec.max != 1:
            return value if divisor is not None and divisor == spec.max else None
        return value / divisor if divisor else None
    return value
