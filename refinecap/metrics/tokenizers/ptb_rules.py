"""Lexer rules of the PTB tokenizer of CoreNLP 3.4.1, including its edge cases.

Patterns match the output of `map_to_character_classes`. The longest match has priority, then the
earlier rule. If a pattern has a capture group, the group is the token, and the rest is trailing
context that counts toward the match length. Alternation in `re` is ordered, so each pattern lists
its longer alternatives first.
"""

import re
from collections.abc import Callable

from refinecap.metrics.tokenizers.character_classes import DIGIT, LETTER, MARK, SYMBOL

Normalizer = Callable[[str], str]


def _build_alternation(words: str) -> str:
    """Build a case-insensitive pattern for `words`. An uppercase initial stays case-sensitive."""
    longest_first = sorted(words.split(), key=len, reverse=True)
    alternatives = (
        f"(?-i:{word[0]}){word[1:]}" if word[0].isupper() else word for word in longest_first
    )
    return "(?i:" + "|".join(alternatives).replace(".", r"\.") + ")"


def _build_replacer(replacements: dict[str, str]) -> Normalizer:
    pattern = re.compile("|".join(map(re.escape, replacements)))
    return lambda token: pattern.sub(lambda match: replacements[match[0]], token)


_keep_token: Normalizer = str
_escape_brackets = _build_replacer({"(": "-lrb-", ")": "-rrb-", " ": "\xa0"})
_normalize_quotes = _build_replacer(
    dict.fromkeys("\x91\u2018\u201b\u2039", "`")
    | dict.fromkeys(["\x92", "\u2019", "\u203a", "&apos;"], "'")
    | dict.fromkeys("\x93\u201c\xab", "``")
    | dict.fromkeys(["\x94", "\u201d", "\xbb", '"', "&quot;"], "''")
)
_SYMBOL_REPLACEMENTS = {
    **dict(zip("()[]{}", ["-lrb-", "-rrb-", "-lsb-", "-rsb-", "-lcb-", "-rcb-"], strict=True)),
    **dict(zip("\xbc\xbd\xbe\u2153\u2154", ["1/4", "1/2", "3/4", "1/3", "2/3"], strict=True)),
    **dict.fromkeys("\x80\xa4\u20a0\u20ac", "$"),
    **{"\xa2": "cents", "\xa3": "#", "&lt;": "<", "&gt;": ">", "&amp;": "&"},
}


def _normalize_symbol(token: str) -> str:
    return _SYMBOL_REPLACEMENTS.get(token.lower(), token)


def _escape_spaces(token: str) -> str:
    return token.replace(" ", "\xa0")


def _remove_soft_hyphens(token: str) -> str:
    return token.replace("\xad", "")


def _unescape_ampersands(token: str) -> str:
    return token.lower().replace("&amp;", "&")


def _drop_token(token: str) -> str:
    return ""


_SPACE = "[ \n\t\xa0\u2000-\u200a\u3000]"
_DIGIT = f"[0-9{DIGIT}]"
_LETTER = f"[A-Za-z{LETTER}]"
_ALNUM = f"[A-Za-z0-9{LETTER}{DIGIT}]"
_ENTITY = "&(?i:[aeiou](?:acute|grave|uml));"
_WORD_START = f"(?:[A-Za-z{LETTER}{MARK}\xad]|{_ENTITY})"
_WORD_CONTINUE = f"(?:[A-Za-z0-9{LETTER}{MARK}{DIGIT}\xad]|{_ENTITY})"
_WORD = f"{_WORD_START}{_WORD_CONTINUE}*+(?:[.!?]{_WORD_START}{_WORD_CONTINUE}*+)*"
_APOSTROPHE = "(?:['\x92\u2019]|(?i:&apos;))"
# Also accepts the backticks and opening quotes that are typed in place of an apostrophe.
_APOSTROPHE_LIKE = "(?:['\x92\u2019`\x91\u2018\u201b]|(?i:&apos;))"
_CLITIC = f"{_APOSTROPHE}(?i:[msd]|re|ve|ll)"
_NEGATION = f"[nN]{_APOSTROPHE_LIKE}[tT]"
_CLAUSE_PUNCTUATION = "[,;:\u3001]"

_XML_NAME = "[A-Za-z][A-Za-z0-9_:.-]*+"
_XML_ATTRIBUTE = f"""{_XML_NAME}(?: *+= *+(?:'[^']*+'|"[^"]*+"))?"""
_XML_TAG = f"<(?:[!?][A-Za-z-][^>\n]*+|{_XML_NAME}(?: ++{_XML_ATTRIBUTE})*+ *+/?|/{_XML_NAME}) *+>"

_URL_DELIMITERS = ' \t\n"<>|()'
_URL_END = f"[^{_URL_DELIMITERS}.!?{{}},-]"
_URL_PATH = f"/[^{_URL_DELIMITERS}]+{_URL_END}"
_WWW_HOST = rf"(?i:www)\.(?:[^{_URL_DELIMITERS}.!?{{}},]++\.)+[A-Za-z]{{2,4}}"
# As in CoreNLP, ",-_" is a character range, so it excludes digits and uppercase letters.
_BARE_HOST = rf"(?:[^{_URL_DELIMITERS}`'.!?{{}}$,-_]++\.)+(?i:com|net|org|edu)"
_DOMAIN_LABEL = f"[^{_URL_DELIMITERS}{{}}\xa0.]++"
_EMAIL = rf"[A-Za-z0-9][^{_URL_DELIMITERS}{{}}\xa0]*@{_DOMAIN_LABEL}(?:\.{_DOMAIN_LABEL})*+>?"

_SLASHED_PART = "[A-Za-z0-9]++(?:-[A-Za-z]++){0,2}"
_HYPHENATED = r"[A-Za-z0-9][A-Za-z0-9.,\xad]*+(?:-(?:(?:[A-Za-z]\.){2,}|[A-Za-z0-9\xad]++))+"
_COMPOUND_PART = f"(?:[dDoOlL]{_APOSTROPHE_LIKE}{_ALNUM})?{_ALNUM}++"
_COMPOUND = f"{_COMPOUND_PART}(?:[-_\u058a\u2010\u2011]{_COMPOUND_PART})*"
_COMPANY_NAME = "[A-Z]++(?:(?:(?i:&amp;)|[+&])[A-Z]++)+"
_EMOTICON_EYE = "[-^x=~<>']"

_INITIALS = (
    "(?:"
    + _build_alternation(
        "canada-u.s sino-u.s korean-u.s eu-u.s japan-u.s non-u.s u.s.-u.k u.s.-u.s.s.r"
    )
    + r"|[A-Za-z](?:\.[A-Za-z])*)"
)
_SENTENCE_START_WORDS = _build_alternation("""
    A About According Additionally After An As At But Earlier He Her Here However If In It Last Many
    More Mr. Ms. Now Once One Other Our She Since So Some Such That The Their Then There These They
    This We What When While Yet You
""")
_NUMBER_ABBREVIATIONS = _build_alternation("art bldg ca fig figs no nos op pp prop")
# These end the token even if a single letter follows: "etc.a" is two tokens, and "mr.a" is one.
_TERMINAL_ABBREVIATIONS = _build_alternation("""
    al ala apr ariz Ark assn aug Az bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak
    dec Del ed.d esq est etc ext feb fla fri ga Ill inc ind intl jan jr jul jun kan kans ky La ltd
    mar Mass md mich minn Miss mo mon mont neb nev nov oct okla Ore Pa penn ph.d plc
    pp?t(?-i:[ye])s? rd rt sep sept seq sq sr sys tel tenn Tex thu thurs tue tues univ va vt Wash
    wed wis wisc wyo
""")
_TITLES = _build_alternation("""
    adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs
    elec ens ft gen gov govs hon insp invt jos lieut lt maj messrs m(?-i:[ft])g mlle mme mr mrs ms
    msgr mt natl pfc ph pres prof profs pvt rep reps rev sen sens sfc sgt spc st ste supt supts
    treas vs wm
""")
_FILE_EXTENSIONS = _build_alternation("""
    bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl
    png ppt ps py sql tar txt wav x xml zip
""")
_APOSTROPHE_WORDS = _build_alternation("c'mon cont'd. e'er ev'ry li'l nat'l nor'easter s'mores")
_CONTRACTIONS = "(?i:cannot|gonna|gotta|lemme|gimme|wanna)"

SIMPLE_WORD = (
    rf"(?!{_CONTRACTIONS}|(?=[A-Za-z]{{1,7}}\.)"
    rf"(?:[A-Za-z]|{_NUMBER_ABBREVIATIONS}|{_TERMINAL_ABBREVIATIONS}|{_TITLES})\.)"
    r"([A-Za-z]++)(?:,|\.(?! \.))?(?=[ \n])"
)
"""Fast path: a word and an optional comma or period, which `RULES` would reduce to the word."""

RULES: tuple[tuple[str, Normalizer], ...] = (
    (r"(?i:c\+\+|[cf]#)", _keep_token),
    (f"(?={_CONTRACTIONS})(...)(?i:not|..)", _keep_token),
    ("(?i:('t)(?:was|is))", _keep_token),
    (_XML_TAG, _escape_spaces),
    ("&(?i:md|mdash|ndash|nbsp);", _drop_token),
    ("&(?i:ht|tl|ur|lr|qc|ql|qr|odq|cdq|#[0-9]+);", _keep_token),
    # Words, and words with apostrophes.
    (f"({_WORD}){_CLITIC}", _remove_soft_hyphens),
    (f"([A-Za-z\xad]*[A-MO-Za-mo-z]\xad*+){_NEGATION}", _remove_soft_hyphens),
    (_WORD, _remove_soft_hyphens),
    (f"{_APOSTROPHE}(?i:n{_APOSTROPHE}?|em|[2-9]0s|till?|cause)", _keep_token),
    (f"(?i:[ldj]|dunkin|somethin|ol){_APOSTROPHE}", _keep_token),
    (f"[A-HJ-XZn]{_APOSTROPHE_LIKE}{_LETTER}{{2,}}", _keep_token),
    (f"{_LETTER}+[aeiouyAEIOUY]{_APOSTROPHE_LIKE}[aeiouA-Z]{_LETTER}*", _keep_token),
    (f"{_APOSTROPHE_WORDS}|[oO]{_APOSTROPHE_LIKE}[oO]", _keep_token),
    (f"([yY]{_APOSTROPHE}){_LETTER}", _keep_token),
    # URLs, email addresses, mentions and hashtags.
    (f"(?i:https?)://[^{_URL_DELIMITERS}{{}}]+{_URL_END}", _keep_token),
    (f"{_WWW_HOST}{_URL_PATH}", _keep_token),
    (_WWW_HOST, _keep_token),
    (f"{_BARE_HOST}(?:{_URL_PATH})?", _keep_token),
    (f"(?:<|(?i:&lt;))?{_EMAIL}", _keep_token),
    (f"@[A-Za-z_][A-Za-z0-9_]*|#{_WORD_START}+", _keep_token),
    (f"({_CLITIC}|{_NEGATION})[^A-Za-z]", _normalize_quotes),
    # Dates, numbers, fractions and prices.
    (f"{_DIGIT}{{1,2}}[-/]{_DIGIT}{{1,2}}[-/]{_DIGIT}{{2,4}}", _keep_token),
    (f"[-+]?(?:{_DIGIT}*+(?:[.:,\xad\u066b\u066c]{_DIGIT}+)+|{_DIGIT}+)", _remove_soft_hyphens),
    (
        "[\u207a\u207b\u208a\u208b]?(?:[\u2070\xb9\xb2\xb3\u2074-\u2079]+|[\u2080-\u2089]+)",
        _normalize_symbol,
    ),
    (rf"(?:{_DIGIT}{{1,4}}[- \xa0])?{_DIGIT}{{1,4}}(?:\\?/|\u2044){_DIGIT}{{1,4}}", _escape_spaces),
    (r"(?i:-[lr][rcs]b-|c\.d\.s|pro-|anti-|s&(?:amp;)?(?:p-500|ls))", _unescape_ampersands),
    (f"(?i:cap{_APOSTROPHE}n|c{_APOSTROPHE}est)", _keep_token),
    (rf"{_SLASHED_PART}(?:\\?/{_SLASHED_PART}){{1,2}}", _keep_token),
    (r"[A-Z]*+\$", _keep_token),
    # Periods that are part of a token. A single letter's period is split off at a sentence end.
    (rf"([A-Za-z])\.{_SPACE}++(?:{_SENTENCE_START_WORDS}|{_XML_TAG}){_SPACE}", _keep_token),
    (rf"({_NUMBER_ABBREVIATIONS}\.){_SPACE}?{_DIGIT}", _keep_token),
    (rf"((?i:pt[ey])\.)(?!\n){_SPACE}(?i:ltd|lim)", _keep_token),
    (rf"({_TERMINAL_ABBREVIATIONS}\.)(?s:..)", _keep_token),
    (rf"{_TITLES}\.", _keep_token),
    (rf"{_INITIALS}\.", _keep_token),
    (f"({_INITIALS}|{_APOSTROPHE}[0-9][0-9]){_SPACE}", _keep_token),
    (rf"((?:{_WORD_CONTINUE}++\.)+{_FILE_EXTENSIONS})(?:{_SPACE}|[.?!,])", _keep_token),
    (rf"({_WORD}\.){_CLAUSE_PUNCTUATION}", _remove_soft_hyphens),
    # Telephone numbers.
    (r"\([0-9]{2,3}\)[ \xa0]?[0-9]{3,4}[- \xa0]?[0-9]{3,5}", _escape_brackets),
    (r"\+{0,2}(?:[0-9]{2,4}[- \xa0]){1,2}[0-9]{3,4}[- \xa0][0-9]{3,5}", _escape_spaces),
    (r"\+{0,2}(?:[0-9]{2,4}[- \xa0]){1,2}[0-9]{6,9}", _escape_spaces),
    (r"(?:\+{0,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}", _keep_token),
    # Emoticons and repeated symbols.
    (r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]", _escape_brackets),
    (
        rf"{_EMOTICON_EYE}_{_EMOTICON_EYE}|\((?:{_EMOTICON_EYE}[_.]?{_EMOTICON_EYE}|[\^x=~<>']-[\^x=~<>'`])\)",
        _escape_brackets,
    ),
    ("-{5,}", _keep_token),
    (r"-{1,4}|\.{3,5}|(?:\.[ \xa0]){2,4}\.", _drop_token),
    (r"@+|#+|_+|\*+|(?:\\\*){1,3}|[?!]+|<<|>>", _keep_token),
    # Compounds.
    (rf"({_HYPHENATED}\.){_CLAUSE_PUNCTUATION}", _remove_soft_hyphens),
    (_HYPHENATED, _remove_soft_hyphens),
    (rf"({_COMPOUND}\.){_CLAUSE_PUNCTUATION}", _keep_token),
    (_COMPOUND, _keep_token),
    (rf"({_COMPANY_NAME}\.){_CLAUSE_PUNCTUATION}", _unescape_ampersands),
    (_COMPANY_NAME, _unescape_ampersands),
    # Quotation marks and single symbols.
    ("(')[A-Za-z][^ \t\n\xa0]", _drop_token),
    (f"{_CLITIC}|{_NEGATION}", _normalize_quotes),
    (
        "[`\x91-\x94\u2018-\u201f\u2039\u203a\xab\xbb]{1,2}|''?|\"|&(?i:quot|apos);",
        _normalize_quotes,
    ),
    (
        rf"&(?i:lt|gt|amp);|[][(){{}}<>=/+%&~^|\\{SYMBOL}\u2044\u207a\u207b\u208a\u208b\u3001]",
        _normalize_symbol,
    ),
)
