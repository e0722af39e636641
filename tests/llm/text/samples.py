"""Texts that tell tokenizers apart."""

import random
import unicodedata

TEXTS = [
    "",
    " ",
    "Hello world",
    " the cat is  sitting,   and\tthinking.\n\n\nI'M sure it's 'Sunday', we'll see'd",
    "def f(x):\r\n    if x[0] >= 1e-3:\n\t\treturn {'a': x**2}  # note\n\n  \n",
    "1 12 123 1234 12345 3.14159 1,000,000 a1b22c333  ½ ²³ ٣٤٥٦ Ⅻ",
    "ends in spaces    ",
    " " * 70 + "x" + "\n" * 9 + "=" * 90,
    "naïve café, Ångström, cafe\u0301, Straße, ſ 'ſ İstanbul, tiếng Việt, привет, ελληνικά",
    "日本語のテキスト、中文。한국어\u3000全角１２３ नमस्ते ภาษาไทย مرحبا",
    "😀👍🏽 👨‍👩‍👧 🇫🇷 ❤️‍🔥 x🦙y",
    "no\u00a0break\u2003em\u2028line\u0085next\u200bzero\ufeff \x0b\x0c \x1c\x1f .",
]
_FRAGMENTS = [
    *"aeEsS12.(' \n\t\r-é猫½😀\u00a0\u0301",
    "  ",
    "'s",
    "'LL",
    " the",
    "ing",
    "123",
    "\n\n",
    " world",
]


def generated_texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(_FRAGMENTS, k=generator.randint(1, 24))) for _ in range(count)]


# One of each class of character that some pattern tells apart, and the strings that some look for.
_VARIED = [
    *"abdlmrstvAZDST019'/_$+<=>^~|`()[]{}.,!?-\\\"  \n\n\t\r\x0b\x1c",
    *"éÉſǅʰªяЯաა猫龦あ・ー한ㄱㄅกཀ\u0301\u093e½٣１Ⅻ。、，！…“—।،€©😀𠀀𝐀",
    *"\u00a0\u0085\u2003\u3000\u200b\u200c\u200d\ufeff\ue000\u0378",
    *("'s", "'LL", "'Re", "'ſ", "camelCase", "HTTPServer", " the", "1234", "1234567", "\r\n", "\n\n", "  "),
    *(" " * 5, " " * 11, "<sentinel:12>", "IMGIMGABZ"),
]


def varied_text(length):
    """Generated from those, and from characters all over Unicode whose class no version disputes."""
    generator = random.Random(0)
    settled = [
        character
        for character in map(chr, generator.sample(range(0xA0, 0x11000), length // 5))
        if unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character) not in ("Cn", "Cs")
    ]
    parts = generator.choices(_VARIED, k=length) + settled
    generator.shuffle(parts)
    return "".join(parts)
