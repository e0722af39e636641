"""Turn texts into vectors of length 1, for search and clustering."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import BinaryIO

import jax
import numpy as np

from tljax._extras import require
from tljax.cli.shared import OpenedModel, add_encoding, add_model_options, at_least, columns_of, expanded, say
from tljax.llm import Tokenizer
from tljax.llm.data.texts import read_texts
from tljax.llm.embedding import embed_ids, embedding_ids
from tljax.llm.files.outputs import check_output, replacing
from tljax.llm.model.pooling import POOLINGS, pooling_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    source("-p", "--prompt", action="append", metavar="TEXT", help="a text; give it several times for more")
    source("-f", "--file", type=expanded, help="a text on each line, or records as finetune reads them")
    add("--columns", type=columns_of, metavar="text=NAME", help="the field that holds a record's text (text)")
    add_encoding(parser)
    add("-o", "--output", type=expanded, metavar="FILE", help="a .npy or .jsonl file (print JSON Lines)")
    add("--pooling", choices=POOLINGS, help="how the tokens make one vector (the file's own, or else mean)")
    before = parser.add_mutually_exclusive_group().add_argument
    before("--prefix", metavar="TEXT", help='put it before each text, such as "query: "')
    before("--prompt-name", metavar="NAME", help="take the prefix from the model's own, such as query")
    add("--max-length", type=at_least(1), metavar="N", help="cut texts at N tokens (refuse those too long)")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.output and args.output.suffix not in (".npy", ".jsonl"):
        raise ValueError(f"the name of the output should end in .npy or .jsonl, got {args.output}")
    if args.prompt and (args.columns or args.encoding):
        raise ValueError("`columns` and `encoding` describe a file, so they have no effect with -p")
    places, texts = None, args.prompt
    if args.file:
        places, texts = zip(*read_texts(args.file, args.columns, args.encoding), strict=True)
    opened = OpenedModel(args)
    is_writer = not jax.process_index()
    if args.output and is_writer:
        check_output(args.output, "embeddings", [args.file, *opened.inputs])
    prefix = args.prefix if args.prompt_name is None else _named_prefix(opened.tokenizer, args.prompt_name)
    rows = embedding_ids(opened.config, opened.tokenizer, texts, prefix, args.max_length, places)
    model, pooling = opened.load(), pooling_of(opened.config, args.pooling)
    with require("tqdm").tqdm(total=len(rows), unit="text", leave=False, delay=1) as bar:
        vectors = embed_ids(model, rows, pooling, bar.update)
    if not is_writer:
        return
    if not args.output:
        return _write_lines(sys.stdout.buffer, texts, vectors)
    with replacing(args.output) as stream:
        np.save(stream, vectors) if args.output.suffix == ".npy" else _write_lines(stream, texts, vectors)
    say(f"wrote {args.output}: {len(vectors):,} x {vectors.shape[1]}, {pooling} pooling")


def _named_prefix(tokenizer: Tokenizer, name: str) -> str:
    if name not in tokenizer.prompts:
        offered = f"only {', '.join(tokenizer.prompts)}" if tokenizer.prompts else "nor any: give --prefix"
        raise ValueError(f"the model has no prompt named {name!r}, {offered}")
    return tokenizer.prompts[name]


def _write_lines(stream: BinaryIO, texts: Sequence[str], vectors: np.ndarray) -> None:
    for text, vector in zip(texts, vectors, strict=True):
        record = {"text": text, "embedding": vector.astype(float).round(8).tolist()}
        stream.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
