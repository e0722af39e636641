"""A small tokenizer.model, trained by the sentencepiece package on generated text."""

import io

from tests.llm.text.samples import TEXTS, generated_texts


def train_sentencepiece(folder, **options):
    import sentencepiece

    model = io.BytesIO()
    like_llama = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS + generated_texts(300)),
        model_writer=model,
        **{"vocab_size": 600, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2},
        **like_llama | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
