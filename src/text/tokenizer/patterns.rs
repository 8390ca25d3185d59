//! The pre-tokenizers' regular expressions. They are llama.cpp's, which differ from Hugging Face's.

/// Ends a pattern whose last alternative is `\s+(?!\S)|\s+`, which [`super::splitter`] supplies.
pub const OR_SPACES: &str = "|{SPACES}";

/// Replaces the names in braces by their [`DEFINITIONS`].
pub fn expand(pattern: &str) -> String {
    let mut expanded = pattern.to_owned();
    for (name, value) in DEFINITIONS {
        expanded = expanded.replace(name, value);
    }
    expanded
}

/// Named subpatterns, each of which may use those below it. As in llama.cpp, characters after Unicode 15.1 belong to no
/// category, and only ASCII letters have a case.
const DEFINITIONS: &[(&str, &str)] = &[
    ("{CONTRACTION}", "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"),
    ("{WORD}", "(?:{LEAD}[{L}{M}]+)"),
    // A word that ends before a capital which follows a small letter.
    (
        "{CAMEL_WORD}",
        "(?:{LEAD}(?:[{UPPER}{M}]*[{LOWER}{M}]+|[{UPPER}{M}]+[{LOWER}{M}]*))",
    ),
    ("{LEAD}", r"[^\r\n{L}{N}]?"),
    ("{OTHER}", r"[^\s{L}{N}]"),
    ("{UPPER}", "[{L}--a-z]"),
    ("{LOWER}", "[{L}--A-Z]"),
    (
        "{HAN}",
        concat!(
            r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}",
            r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}\x{2F800}-\x{2FA1F}]"
        ),
    ),
    ("{L}", r"[\pL&&\p{Age=15.1}]"),
    ("{M}", r"[\pM&&\p{Age=15.1}]"),
    ("{N}", r"[\pN&&\p{Age=15.1}]"),
    ("{P}", r"[\pP&&\p{Age=15.1}]"),
    ("{S}", r"[\pS&&\p{Age=15.1}]"),
];

pub const GPT2: &str = r"'(?:[stmd]|re|ve|ll)| ?{L}+| ?{N}+| ?{OTHER}+|{SPACES}";
pub const LLAMA3: &str = r"{CONTRACTION}|{LEAD}{L}+|{N}{1,3}| ?{OTHER}+[\r\n]*|\s*[\r\n]+|{SPACES}";
pub const QWEN2: &str = r"{CONTRACTION}|{LEAD}{L}+|{N}| ?{OTHER}+[\r\n]*|\s*[\r\n]+|{SPACES}";
pub const UFAKZEKA: &str = r"{LEAD}{L}+|{N}| ?{OTHER}+[\r\n]*|\s*[\r\n]+|{SPACES}";
pub const QWEN35: &str =
    r"{CONTRACTION}|{LEAD}[{L}{M}]+|{N}| ?[^\s{L}{M}{N}]+[\r\n]*|\s*[\r\n]+|{SPACES}";
pub const SEED_CODER: &str = r"{CONTRACTION}|{LEAD}{L}+|{N}| ?{OTHER}+|\s*[\r\n]+|{SPACES}";
pub const BLOOM: &str = r" ?[^\s()|.,!?\x{2026}\x{3001}\x{3002}\x{FF0C}\x{964}\x{6D4}\x{60C}]+";
/// The pattern of `tekken` up to version 0.3.0 and llama.cpp b10572. A combining mark ends a word.
pub const FORMER_TEKKEN: &str = concat!(
    r"{LEAD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)",
    r"|{N}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}"
);
pub const TEKKEN: &str = r"{CAMEL_WORD}|{N}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}";
pub const TEKKEN_NUM3: &str = r"{CAMEL_WORD}|{N}{1,3}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}";
pub const TINY_AYA: &str = r"{WORD}{CONTRACTION}?|{N}{1,3}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}";
pub const YOUTU: &str = r"{WORD}{CONTRACTION}?|{N}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}";
pub const FLINT: &str = r"{WORD}{CONTRACTION}?| ?[{P}{S}]+[\r\n]*|\s*[\r\n]+|{SPACES}";
pub const EXAONE_MOE: &str = concat!(
    r"{CONTRACTION}|{LEAD}{L}(?: ?{L}|{M})*",
    r"|{N}| ?{OTHER}+[\r\n/]?|\s*[\r\n]+|{SPACES}"
);
pub const K2_HORIZON: &str = concat!(
    r"{CONTRACTION}|'\x{17F}|{LEAD}[{L}{M}\x{200C}\x{200D}]+",
    r"|{N}{1,3}| ?{OTHER}+[\r\n]*|\s*[\r\n]+|{SPACES}"
);
pub const GPT4O: &str =
    r"{CAMEL_WORD}{CONTRACTION}?|{N}{1,3}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}";
/// It differs as [`FORMER_TEKKEN`] does.
pub const FORMER_GPT4O: &str = concat!(
    r"{LEAD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*){CONTRACTION}?",
    r"|{N}{1,3}| ?{OTHER}+[\r\n/]*|\s*[\r\n]+|{SPACES}"
);
pub const KIMI: &str =
    r"{HAN}+|{LEAD}[{L}--{HAN}]+{CONTRACTION}?|{N}{1,3}| ?{OTHER}+[\r\n]*|\s*[\r\n]+|{SPACES}";
pub const DEEPSEEK3: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n{L}{P}{S}]?[{L}{M}]+",
    r"| ?[{P}{S}]+[\r\n]*|\s*[\r\n]+|{SPACES}"
);
pub const SPARK: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n{L}{P}{S}]?[{L}{M}]+",
    r"| ?[{P}{S}]+|[\r\n]|{SPACES}"
);
/// DeepSeek-V3's pattern in version 0.1.0. Like llama.cpp before afd439df1, it does not count `~` as a symbol.
pub const FORMER_DEEPSEEK3: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n{L}{P}[{S}--~]]?[{L}{M}]+",
    r"| ?[{P}[{S}--~]]+[\r\n]*|\s*[\r\n]+|{SPACES}"
);

// In llama.cpp a literal range never matches whitespace outside ASCII, such as U+3000.
pub const DEEPSEEK_PUNCTUATION: &str =
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+";
pub const CJK: &str = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}--\s]+";
pub const HAN_AND_KANA: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";
pub const YOUTU_SCRIPTS: &str = concat!(
    r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+",
    r"|[\x{2014}\x{2018}\x{2019}\x{201C}\x{201D}\x{2026}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}",
    r"\x{FF01}\x{FF0C}\x{FF1A}\x{FF1B}]+",
    r"|[\x{3105}-\x{312F}]+|[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
);
pub const ASIAN_SCRIPTS: &str = concat!(
    r"[\x{E40}-\x{EFF}\x{1000}-\x{109F}\x{1100}-\x{11FF}\x{1780}-\x{17FF}\x{2F00}-\x{2FDF}",
    r"\x{3040}-\x{30FF}\x{3400}-\x{4DBF}\x{4E00}-\x{FAFF}\x{FF65}-\x{FF9F}]+"
);
pub const CASED_WORD: &str = concat!(
    r"\s?[",
    r"\x{41}-\x{5A}\x{61}-\x{7A}\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}",
    r"\x{1C4}-\x{293}\x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}",
    r"\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}",
    r"\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}",
    r"\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}",
    r"\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}",
    r"\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}",
    r"\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}",
    r"\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}",
    r"\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}",
    r"\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}",
    r"\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}",
    r"\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}",
    r"\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}",
    r"\x{1E900}-\x{1E943}",
    "]+"
);
