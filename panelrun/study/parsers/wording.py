"""The words and marks that show how a reply means an answer that it mentions. All are matched against folded text.

A mention counts only after words that are listed here, so a language that is missing loses answers and invents none.
"""

import unicodedata
from functools import cached_property

import regex


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        character = chr(code)
        category, form = unicodedata.category(character), unicodedata.decomposition(character)
        if category == "Nd":
            folded = str(unicodedata.digit(character))
        elif form.startswith(("<wide>", "<narrow>", "<font>", "<circle>", "<noBreak>")) or category == "Zs":
            folded = unicodedata.normalize("NFKC", character)  # not all of NFKC, which would make 22 of 2²
        else:
            folded = "" if category == "Cf" or character == "\ufe0f" else character
        self[code] = folded
        return folded


_FOLDING = _Folding(str.maketrans({"−": "-", "’": "'", "٫": ".", "٬": "", "،": ",", "؟": "?", "٪": "%", "⁄": "/"}))


def fold(text: str) -> str:
    """One spelling of each digit, width and accent, with no invisible marks. Letter case stays."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_FOLDING))


class Wording:
    """A pattern in any letter case, compiled when first needed, as most replies are a bare answer."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern

    @cached_property
    def forward(self) -> "regex.Pattern[str]":
        return regex.compile(self.pattern, regex.IGNORECASE)

    @cached_property
    def _backward(self) -> "regex.Pattern[str]":
        return regex.compile(self.pattern, regex.IGNORECASE | regex.REVERSE)

    def within(self, text: str) -> bool:
        return self.forward.search(text) is not None

    def starts(self, text: str) -> bool:
        return self.forward.match(text) is not None

    def ends(self, text: str) -> bool:
        return self._backward.match(text) is not None

    def fills(self, text: str) -> bool:
        return self.forward.fullmatch(text) is not None


UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}"  # scripts in which a word may touch the next
LETTER = rf"[^\P{{L}}{UNSPACED}]"


def words(spaced: str, unspaced: str = "") -> str:
    """A pattern for any of these, which are set apart by spaces. An underscore stands for a space."""
    either = rf"(?<!{LETTER})(?:{'|'.join(spaced.split()).replace('_', ' ')})(?!{LETTER})"
    return f"(?:{'|'.join([either, *unspaced.split()])})"


_COMMAND = r"\\(?:boxed|fbox|text|textbf|mathrm|mathbf)\{"
OPENERS = rf"(?:[\s*_`\"'“„‘«»‹「『(\[{{【〈《$#¡¿•✅]|{_COMMAND}|\\[(\[$]|<\|?[a-z_]{{1,20}}\|?>){{0,24}}"
CLOSERS = r"(?:[ \t*_`\"'”“‘»«›」』)\]}】〉》\p{Sc}✅]|\\[)\]]|<(?:[/|]|(?=end_))[a-z_]{1,20}\|?>){0,24}"
_FULL_STOP = r"[.!。।۔։።]"

_ANSWER = words(
    "answer ans verdict score rating grade label choice result decision judge?ment classification category sentiment "
    "prediction response output guess estimate winner correct total overall solution "
    "(?:correct|right|best)_(?:option|letter|one|number) "
    "final_number respuesta(?:_correcta|_final)? resposta(?:_correta|_final)? réponse(?:_correcte|_finale)? antwort "
    "risposta(?:_corretta)? antwoord svar vastaus odpowiedź cevap jawaban(?:nya)? jibu đáp_án ответ відповідь "
    "απάντηση الإجابة(?:_الصحيحة)? الجواب جواب پاسخ ה?תשובה उत्तर উত্তর puntuación bewertung оценка",
    "答案 回答 答え 正解 解答 答 评分 評分 得分 分数 結果 结果 정답 답 점수 คำตอบ",
)
_IS = words(
    r"(?:is|would_be|will_be|should_be|must_be)(?:_(?:clearly|therefore|definitely|thus|indeed|simply))? "
    "es est ist lautet è é هي هو adalah là",
    "应该是 是 为 為 は 은 는 คือ",
)
_CHOOSE = words(
    r"I(?:'d|'ll|_would|_will|_can)?_(?:choose|pick|select|(?:go|respond)_with|say|guess|answer|vote"
    r"|(?:rate|give|score)(?:_(?:it|this|(?:this|the)_\w{1,15}))?(?:_as)?)",
    "选择 选",
)
_OPTION = words("(?:the_)?(?:option|letter|choice|number) opción opção вариант", "选项")
_NAMED = rf"{OPENERS}(?:(?:{_OPTION}|(?-i:an?) ){OPENERS})?"
_THEN = r"(?::| ?[-–—] )?"
_TO_IT = r"(?: (?:to|for|in) (?:the|this|your|that)(?: \w{1,15})?| here| you(?:'re| are) looking for)?"

# What stands just before a mention.
STATES = Wording(
    rf"(?:{_ANSWER}{_TO_IT}[\s*_\"']{{0,12}}(?:{_IS}[\s*]{{0,3}}{_THEN}|[:=]|[-–—] )|{_CHOOSE}{_THEN}"
    rf"|{words('(?:score|rating|grade|answer)_of')}|\\boxed\{{|<answer>|\[\[|\[result\]){_NAMED}"
)
OPENS = Wording(rf"(?:- ?)?(?:{words('so well therefore thus hence absolutely definitely certainly')},?)?{_NAMED}")
_LINKS = words("(?<!there_)is are was were (?<!to_)be it's that's so corresponds_to(?:_answer)?")
DESCRIBES = Wording(rf"(?:{_LINKS}:?|(?<!{LETTER})(?-i:I) ){_NAMED}")
INTRODUCES = Wording(rf"{words('the an? is it my')}.*: {_NAMED}")
EQUALS = Wording(rf"(?:=|{words('is are was were be it.s that.s equals? equal_to (?:a|the)_total_of')}:?){OPENERS}")
ANY_WORD = Wording(rf"(?-i:[a-z])[:,]? {OPENERS}")
OPERATOR = (
    "plus minus times (?:multiplied|divided)_by squared cubed to_the_power percent_of more_than less_than fewer_than"
)
_OPERATES = "add(?:ing)? subtract(?:ing)? multiply(?:ing)? divid(?:e|ing) doubl(?:e|ing) twice half"
_KNOWN = "the these those all both"  # "the four sides" is no news
_TAKES = words(f"{OPERATOR} {_OPERATES} {_KNOWN} of by and or to from for on per after before")
OPERAND = Wording(rf"(?:{_TAKES}| [*×] ){OPENERS}")
CIRCUMSTANCE = Wording(rf"{words('in at per for of on with each every')}(?: the| an?)? {OPENERS}")
LISTS = Wording(rf"(?:{words('or and', '或')}|[/&、]|(?<!{LETTER})(?-i:[A-Z\d])\)?,){_NAMED}")
BOUNDS = Wording(
    words(
        "about around approx(?:imately|\\.)? roughly nearly almost over under above below between than least most "
        "up_to close_to near within negative",
        "大约 约 約",
    )
    + OPENERS
)
NUMBERS_A_PART = Wording(
    words("step question problem part figure table line page item version example confidence:? no\\.") + " #?"
)
NAMES_A_THING = Wording(words("vitamins? hepatitis influenza cytochrome protein blood_(?:type|group)") + " ")

# What stands just after one.
CAPTION = Wording(
    r"(?=[a-z])(?:(?<=(?<!\w)(?-i:[A-Z])\*{0,2}[.):]\*{0,2} )"
    + words(
        "(?:it_)?(?:cannot|can't|can_not)_be_determined can(?:not|'t)_(?:answer|tell) not_enough_info(?:rmation)? "
        "none_of_the(?:se|_above) unclear uncertain not_sure it_depends probably(?:_not)? "
        "(?:both|neither)_[A-Z]_(?:and|nor)_[A-Z]"
    )
    + r"|(?<=\A\W{0,2}yes\W{2,4})it(?: is|'s) possible"
    + r"|(?<=\A\W{0,2}(?:no|false)\W{2,4})"
    + words("(?:(?:that|this)(?:_is|'s)_)?(?:wrong|incorrect|not_(?:right|correct)) not_really")
    + rf")(?={CLOSERS}(?:\Z|[\n.!]))"
    + r"|(?<=(?<!\w)(?-i:[A-Z])\)\*{0,2} )(?-i:Not|Never|Neither|Cannot|Wrong(?=, (?:Not w|W)rong))"
    + rf"\b(?! {words('correct right the this it true valid mind be_(?:right|correct)')})"
)
ENDS = Wording(
    rf"(?:的|です|입니다)?{CLOSERS}(?:है)?(?:\Z|[\r\n,;:、]|{_FULL_STOP}|[-–—] |—|\(|(?<=[)\]】])"
    rf"|{words('because since as')}(?! well))"
)
GOES_ON = Wording(
    " " + words("it they there he she we you I to_th(?:is|at) with_(?:this|that|it|the_(?:statement|claim))")
)
IS_RIGHT = Wording(
    rf"{CLOSERS}(?:[.:]? [\w ]{{1,30}}?)? is (?:correct|right|the (?:(?:correct|right|best|final) )?"
    rf"(?:answer|option|choice|result)){_TO_IT}{CLOSERS}(?:\Z|[\n,;.!]|because)"
)
IS_OPERAND = Wording(
    rf"{CLOSERS}(?:(?:[a-z]{{1,6}}(?: ?/ ?[a-z]{{1,6}})? (?=[*×] ))?[-+*/×÷·^=x<>] ?[-($\\]{{0,3}}\d"
    rf"|and \d|\\(?:times|cdot|div)|{words(f'{OPERATOR} by is')})"
)
UNIT = Wording(
    rf"{CLOSERS}(?:°? ?(?:\\[, ] ?)?(?:{_COMMAND} ?)?[\p{{L}}\p{{M}}/²³]{{1,20}}(?: \p{{L}}{{1,20}})?|°)"
    rf"{CLOSERS}(?:\Z|\n|{_FULL_STOP})"
)
POINTS = Wording(" ?" + words("points? stars?", "分 点 點 점"))
COUNTS = Wording(r" (?!points|stars|this)[a-z]{3,}s\b")  # 3 flaws
ABOUT_THE_TASK = Wording(
    r" (?:\w+ )?"
    + words(
        "things? reasons? steps? options? possibilities answers? issues? problems? errors? mistakes? concerns? "
        "flaws? weakness(?:es)? strengths? typos? shortcomings? caveats? "
        "paragraphs? sentences? cases? interpretations? solutions? factors_to ways_to more"
    )
)
CONDITION = words("if unless whether suppose supposing assume assuming provided")
QUALIFIES = Wording(
    rf"{CLOSERS}[,(]?[\"”]? ?"
    + words(
        "or(?!_\\w+_(?:hundred|thousand)) and_(?:also|no|yes|up|above|over) if unless only_if "
        "assuming at_(?:least|most|best) ish "
        "approx(?:imately)? (?:he|she|they|the_\\w+)_(?:said|says|wrote|replied|answered) according_to",
        "或 还是 以上 以下 左右 吗 嗎",
    )
)

# What stands anywhere in its clause or sentence.
NEGATION = words(
    r"not never neither nor cannot \w{1,8}n't wrong incorrect false_answer invalid error except rather_than "
    "no_answer instead_of opposite least worst unlikely eliminated? rules?_out doubt nicht falsche? keine? "
    "pas faux fausse "
    "mauvaise incorrect[aoe] incorreta errada sbagliata не неверн\\w+ неправильн\\w+ ليس ليست नहीं गलत",
    "不是 不对 不正确 不选 错误 錯誤 并非 ではな じゃな 間違 不正解 아니 아닙 아님 오답",
)
NEGATES = Wording(f"{NEGATION}|{words('nothing none_of no_(?:part|one)')}")
DENIES = Wording(rf"(?:{NEGATION}|{words('no')}(?= ))(?: (?:be|is|es|it's))?{_NAMED}")
IS_DENIED = Wording(
    rf"{CLOSERS}(?:(?:,|,? and|,? or) (?-i:[A-HJ-Z]|\d+)\b){{0,6}}(?:(?<=\))\w[\w ]{{0,30}}?)? ?"
    rf"(?:(?:{words('is are was does do would can ist est es')} (?:also |clearly )?)?{NEGATION}"
    rf"|(?:[-–—:,(]|\.(?= incorrect)) ?{words('wrong incorrect not_really')}|: no{_FULL_STOP}?\Z)"
)
HEDGES = Wording(
    words(
        "maybe perhaps (?<!the_most_)(?:probabl[ye]|likely) possibl[ye] presumably apparently either sometimes "
        "somewhat partly partially arguably tempted initially at_first quizás? tal_vez talvez peut-être "
        "vielleicht forse probablemente wahrscheinlich возможно наверное может_быть ربما शायद",
        "可能 也许 也許 或许 大概 たぶん 多分 かも 아마",
    )
)
IS_HEDGED = Wording(
    rf"(?:\W{{1,4}}\w{{1,20}}){{0,3}}?\W{{1,4}}{HEDGES.pattern}(?: \w+)?{CLOSERS}(?:\Z|[\n,]|{_FULL_STOP})"
)
CONTRASTS = Wording(words("but however though although yet also too better best instead actually equally as_well both"))
MODAL = Wording(words("may might could seems? also"))
SUPPOSES = Wording(CONDITION)
_SAYS = (
    r"(?<!(?<!\w)I(?:'d|'ll|_would|_will)?_)(?:says?|said|writes?|wrote|written|claims?|claimed|states?|stated|quotes?|"
    "quoted|quotation|answered|replied|responded|chose|picked|selected|marked|gave|argues?|asserts?|insists?|asks?|"
    r"asked|told) e\.g\. such_as"
)
CITES = Wording(  # ends the words before a quotation
    words(f"{_SAYS} reads contains includes ends begins excerpt for_(?:example|instance)")
    + rf"(?: that)?[,:]?{OPENERS}(?:json\s{{0,4}})?"
)
REPORTS = Wording(
    words(
        f"{_SAYS} example format "
        "(?:some|many|others|people|he|she|they|you)_(?:\\w+_)?(?:thinks?|believes?) thought "
        "(?:your|his|her|their|(?:student|user|model|assistant|candidate|author)'s|previous|original|earlier|first|"
        "initial|given|common|reference|expected|proposed|m(?:ax|in)(?:imum)?|highest|lowest|confidence|perfect|"
        "passing|trap|tempting)_(?:final_)?(?:answer|choice|score|rating|response|guess|verdict) "
        "distractor common_mistake exclude myth_that used_to_(?:think|believe) "
        "(?:to_(?:get|earn|reach|achieve)|short_of)_an?_(?:score|rating) confidence dijo dice sagte? dit",
        "说 說",
    )
)
ACCORDING_TO = Wording(words("according_to(?!_(?:my|the_(?:passage|text|information|context|question|data)))"))
_SUMS_UP = words("so is are was were total makes? making means has have but for")
ITEMISES = Wording(rf", (?:including|which includes) (?:(?!{_SUMS_UP})[\w ,])*")  # 32 teeth, including 8 incisors
CONCLUDES = Wording(words("so therefore thus hence in_total altogether now which_(?:means|is)"))
IS_ENGLISH = Wording(words("the an? is are has have of at he she it they there will would and"))
SPEAKS_OF_ITSELF = Wording(words("(?-i:I)(?!_think|_believe|_get|_got) let's let_me"))
JOINS = Wording(
    words("or and to but though although ou oder o или", "或 至 到 か")
    + r"|\A[^=]{0,5}\Z"
    + rf"|\A (?!{words('because since with after from')})\w+ \Z"  # 2 hours 30 minutes
)

# What stands anywhere in the reply.
DOUBTS = Wording(
    words(
        r"(?:not|n't)_(?:\w+_)?(?:sure|certain) unsure uncertain unclear no_idea (?:it|that|this|answer)_depends "
        r"(?:do_not|don't)_know (?:hard|difficult|impossible|not_possible)_to_(?:say|tell|know|determine) "
        r"(?:cannot|can't|can_not|unable_to|won't|will_not|not_able_to)_(?:be_)?(?:sure|certain|say|tell|decide|"
        r"determined?|choose|answer|rate|judge|grade|know|predict|help|provide|give) not_enough_information no_sé "
        "please_(?:give|provide|share|send|clarify) yes,_I(?:_can_(?:answer|help)|_understand|(?:'m|_am)_ready) "
        "I_(?:refuse|decline)_to_(?:answer|rate|say|choose) what_is_(?:the|your)_question",
        "不确定 不知道 无法 わかりません",
    )
)
UNDECIDABLE = Wording(r"unclear|uncertain|.*(?:information|say|tell|know|determined?)")  # some of those doubts
DECLINES = Wording(words("as_an_AI I(?:'m|_am)_sorry I_(?:do_not|don't)_have please_(?:call|contact|text)"))
RETRACTS = Wording(
    words(
        "wait(?=[,.!:]|_no) on_(?:second_thoughts?|reflection) correction(?=:) scratch_that I_(?:was|am)_wrong kidding "
        "I_meant? I_misread (?:my|that_was_a)_mistake oops "
        "(?:that|this|which)(?:_answer)?(?:_is|_was|'s|_would_be)_(?:wrong|incorrect|"
        "not_(?:right|correct)) none_of_the(?:se|_above|_options) (?<=(?:^|[.!,\\n—-])_?)(?:actually|or_rather)(?=,)"
    )
)
