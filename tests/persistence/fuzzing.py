"""Corrupt model files at random and load them: python fuzzing.py FIRST_SEED N_SEEDS X.pickle

Run it with NUMBA_BOUNDSCHECK=1. Most mutations keep the zip checksums valid, so that they reach
the validation of the content. Loading and prediction must either succeed or raise ValueError.
"""

import faulthandler
import io
import json
import pickle
import resource
import sys
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from voxgrove import load

NUMBERS = 0, 1, -1, 2, 3, 7, 255, 10**6, 2**31 - 1, -(2**31), 2**63, 0.5, 1e-30, 1e30
VALUES = *NUMBERS, None, True, "", "auto", [], {}, [[]], {"$float": "nan"}, {"$float": "inf"}


def choose_item(items, rng):
    return items[rng.integers(len(items))]


def mutate_bytes(content, rng):
    start = rng.integers(len(content))
    return (
        content[:start]
        + rng.bytes(rng.integers(9))
        + content[start + choose_item((1, 8, 10**9), rng) :]
    )


def mutate_array(array, rng):
    mutation_type, array = rng.integers(8), np.atleast_1d(array)
    if mutation_type > 3 and array.size:
        value = choose_item((*NUMBERS, np.nan, np.inf, array.max() + 1, array.size), rng)
        array.flat[rng.integers(array.size)] = np.array(value).astype(array.dtype)
        return array
    reshaped = (
        array[:-1],
        array[..., :-1],
        array[None],
        array[::-1],
        array.ravel(),
        array.repeat(2, -1),
    )
    return choose_item((*reshaped, array.astype(choose_item("?bhilfd", rng)), 0 * array), rng)


def iter_entries(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        if key != "$array":
            yield value, key
        if key != "names":  # feature names are most of a segmenter's manifest
            yield from iter_entries(value[key])


def mutate_manifest(manifest, rng):
    entries = list(iter_entries(manifest))
    (container, key), (source, source_key), mutation_type = (
        choose_item(entries, rng),
        choose_item(entries, rng),
        rng.integers(8),
    )
    if mutation_type == 0:
        del container[key]
    else:
        container[key] = json.loads(
            json.dumps(source[source_key] if mutation_type == 1 else choose_item(VALUES, rng))
        )
    return manifest


def corrupt_file(source, target, rng):
    if rng.random() < 0.1:
        target.write_bytes(mutate_bytes(source.read_bytes(), rng))
        return
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = choose_item(list(members), rng) if rng.random() < 0.5 else "manifest.json"
    if name == "manifest.json":
        members[name] = json.dumps(mutate_manifest(json.loads(members[name]), rng))
    elif rng.random() < 0.1:
        members[name] = mutate_bytes(members[name][:128], rng) + members[name][128:]
    else:
        np.save(stream := io.BytesIO(), mutate_array(np.load(io.BytesIO(members[name])), rng))
        members[name] = stream.getvalue()
    with zipfile.ZipFile(target, "w") as archive:
        for member in members.items():
            archive.writestr(*member)


def load_and_predict(path, X, method):
    try:
        model = load(path)
    except ValueError:
        return "load rejected"
    try:
        getattr(model, method)(X)
    except ValueError:
        return "prediction rejected"
    return "predicted"


def main(first_seed, n_seeds, inputs_path):
    cases, target = pickle.loads(inputs_path.read_bytes()), inputs_path.with_name("corrupt")
    sources = {name: Path(__file__).with_name("v1") / f"{name}.voxgrove" for name in cases}
    cases["deep_segmenter"] = cases["segmenter"]
    sources["deep_segmenter"] = Path(__file__).with_name("v2") / "deep_segmenter.voxgrove"
    for name, case in cases.items():
        assert load_and_predict(sources[name], *case) == "predicted"
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**31,) * 2)
    warnings.simplefilter("ignore")
    outcomes = Counter()
    for seed in range(first_seed, first_seed + n_seeds):
        rng = np.random.default_rng(seed)
        name = choose_item([*cases, "segmenter", "segmenter"], rng)  # most unchecked indexing
        corrupt_file(sources[name], target, rng)
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            outcomes[load_and_predict(target, *cases[name])] += 1
        except Exception as error:
            outcomes[f"seed {seed}, {name}: {error!r}"] += 1
    print(json.dumps(outcomes, indent=0))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
