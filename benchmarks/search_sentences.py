"""Embeds sentences from the docstrings of Python files, for benchmarks/search.py.

Usage: python benchmarks/search_sentences.py SOURCE_DIRECTORY OUTPUT.npy
onnxruntime has no build for Python 3.15, so run it in an older environment with onnxruntime, tokenizers and
huggingface_hub.
"""

import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCE_COUNT = 41_000
BATCH_SIZE = 64


def collect_sentences(directory):
    sentences = set()
    for path in Path(directory).rglob("*.py"):
        for docstring in re.findall(r'"""(.*?)"""', path.read_text(errors="ignore"), re.DOTALL):
            sentences.update(re.findall(r"\b[A-Z][a-z]+(?: [a-z,]+){4,14}\.", " ".join(docstring.split())))
    sentences = sorted(sentences)
    return [sentences[index] for index in np.random.default_rng(0).permutation(len(sentences))[:SENTENCE_COUNT]]


def embed_sentences(sentences):
    """Returns mean-pooled unit vectors. Each batch has one token count, so it needs no padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    token_ids = [tokenizer.encode(sentence, padding=None).ids for sentence in sentences]
    lengths, embeddings = np.array([len(ids) for ids in token_ids]), np.empty((len(sentences), 384), np.float32)
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for batch in np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE)):
            ids = np.array([token_ids[row] for row in batch], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            embeddings[batch] = session.run(None, inputs)[0].mean(1)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


if __name__ == "__main__":
    np.save(sys.argv[2], embed_sentences(collect_sentences(sys.argv[1])))
