"""Texts that tell tokenizers apart."""

import random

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
