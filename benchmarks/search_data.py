"""The vectors of benchmarks/search.py, and their FAISS indexes. Both are kept in CACHE_DIRECTORY."""

import json
import os
import time
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq
lazy from huggingface_hub import hf_hub_download
lazy from safetensors import safe_open

from benchmarks.harness import DATA_DIRECTORY
from benchmarks.subspace import generate_gaussian_clusters

CACHE_DIRECTORY = Path(os.environ.get("DUCKCLUST_SEARCH_CACHE", Path.home() / ".cache/duckclust-benchmarks"))
QUERY_COUNT = 1000
HNSW_LINKS = 32  # The value in FAISS's guidelines. efConstruction keeps its default, 40.
METRICS = {
    "minilm": "cosine",
    "gpt2": "cosine",
    "t5": "dot",
    "sentences": "cosine",
    "sift": "euclidean",
    "planted": "euclidean",
    "uniform": "euclidean",
}
TOKEN_EMBEDDINGS = {
    "minilm": ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "embeddings.word_embeddings.weight"),
    "gpt2": ("openai-community/gpt2", "wte.weight"),
    "t5": ("google-t5/t5-small", "shared.weight"),
}


def _read_vectors(name):
    if name == "planted":
        return generate_gaussian_clusters(1_001_000, 20, 40, 4, 10)
    if name == "uniform":
        return np.random.default_rng(0).random((1_001_000, 20), np.float32)
    if name == "sift":
        vectors = np.stack(pq.read_table(DATA_DIRECTORY / "vectors/sift5k_base.parquet")["vec"].to_numpy())
    elif name == "sentences":
        raise SystemExit(f"write {CACHE_DIRECTORY / 'sentences.npy'} with benchmarks/search_sentences.py")
    else:
        repository, tensor_name = TOKEN_EMBEDDINGS[name]
        with safe_open(hf_hub_download(repository, "model.safetensors"), "np") as tensors:
            vectors = tensors.get_tensor(tensor_name)
    return vectors[np.random.default_rng(0).permutation(len(vectors))]


def load_vectors(name):
    """Returns the queries and the rows to index."""
    if not (path := CACHE_DIRECTORY / f"{name}.npy").exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(path, _read_vectors(name))
    return np.split(np.load(path), [QUERY_COUNT])


def to_faiss_vectors(name, vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if METRICS[name] == "cosine" else vectors


def get_faiss_metric(name):
    return faiss.METRIC_L2 if METRICS[name] == "euclidean" else faiss.METRIC_INNER_PRODUCT


def load_hnsw(name):
    """Returns the index, and its build's CPU seconds on one thread."""
    path, seconds_path = CACHE_DIRECTORY / f"{name}.hnsw", CACHE_DIRECTORY / f"{name}.hnsw.json"
    if not seconds_path.exists():
        points, thread_count = to_faiss_vectors(name, load_vectors(name)[1]), faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        index, start = faiss.IndexHNSWFlat(points.shape[1], HNSW_LINKS, get_faiss_metric(name)), time.process_time()
        index.add(points)
        seconds = time.process_time() - start
        faiss.omp_set_num_threads(thread_count)
        faiss.write_index(index, str(path))
        seconds_path.write_text(json.dumps(seconds))
    return faiss.read_index(str(path)), json.loads(seconds_path.read_text())
