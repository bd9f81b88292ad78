"""Fuzz targets for the readers of Stoker's own files, seeded from tests/stored. Whatever they accept is then used."""

import io
import json
import math
import os
from dataclasses import asdict
from types import SimpleNamespace
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZIP_STORED, ZipFile

import numpy as np

from stoker.experts.calibration import file as calibration_file
from stoker.experts.calibration.costs import split_rule
from stoker.experts.simulator import Simulator, belady
from stoker.experts.trace import read_trace
from stoker.kernels.table_files import file_names, to_entry
from stoker.kernels.table_lookup import find_table
from stoker.kernels.tables import Table
from stoker.state.offload.codec import BadEntryError, Codec, EntryInfo, EntryKind
from stoker.tune.resume import SavedSearch
from stoker.tune.sweep import SweepReport
from stoker.tune.worker import TuneSetup
from tests.fuzz import mutations
from tests.stored.contents import CPU, GPU, SETUP, SHAPE, STORED


class Ignored(Exception):
    """The reader ignored the file without raising, which counts as a clear refusal."""


def _found(value):
    if not value:
        raise Ignored
    return value


def _changing(folder, stored, pattern):
    """Makes `folder` the cache folder, and returns a function that writes a mutated copy of a stored file there."""
    [source] = (STORED / stored).glob(pattern)
    path = folder / source.relative_to(STORED / stored)
    path.parent.mkdir(exist_ok=True)
    os.environ["STOKER_CACHE_DIR"] = str(folder)
    return lambda rng: path.write_bytes(mutations.of_json(rng, source.read_bytes()))


def context_entry(folder):
    codec = Codec(bytes(range(16)))

    def attempt(rng):
        label = EntryInfo(rng.choice(list(EntryKind)), 128, rng.randbytes(16), 64)
        entry, payload = codec.blank(label)
        payload[:] = np.frombuffer(rng.randbytes(64), np.uint8)
        changed = mutations.of_bytes(rng, sealed := bytes(codec.seal(label, entry)))
        try:
            codec.open(label, memoryview(changed))
        except BadEntryError:
            raise Ignored from None
        assert changed == sealed

    return attempt


def trace(folder):
    """A mutated ZIP member gets a correct checksum, since otherwise it would never reach the parser."""
    with ZipFile(STORED / "trace-1" / "closed.npz") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def attempt(rng):
        name, is_inside, file = rng.choice(sorted(members)), rng.random() < 0.6, io.BytesIO()
        with ZipFile(file, "w", rng.choice([ZIP_STORED, ZIP_DEFLATED] * 4 + [ZIP_BZIP2, ZIP_LZMA])) as archive:
            archive.comment = rng.choice([b"", b"unfinished"])
            for each, data in members.items():
                with archive.open(each, "w", force_zip64=rng.random() < 0.5) as member:
                    member.write(mutations.of_bytes(rng, data) if is_inside and each == name else data)
        path = folder / "trace.npz"
        path.write_bytes(file.getvalue() if is_inside else mutations.of_bytes(rng, file.getvalue()))
        read = read_trace(path)
        Simulator(read.experts.shape[1], read.num_experts, 5, "frequency").run(read)
        belady(read, 5)

    return attempt


def tiles(folder):
    changes = {target: _changing(folder, "tiles-1", f"*/{file_names(SHAPE, target)[0]}") for target in (GPU, CPU)}

    def attempt(rng):
        changes[target := rng.choice([GPU, CPU])](rng)
        _, table = _found(find_table(SimpleNamespace(target=target, check_table=lambda shape, table: None), SHAPE))
        assert all(tokens > 0 for tokens in table.edges())

    return attempt


def search(folder):
    change = _changing(folder, "search-1", "*/*")

    def attempt(rng):
        change(rng)
        saved = SavedSearch.of(TuneSetup(SHAPE), GPU)
        results = list(_found(saved.results).values())
        Table({each.tokens: each.choice for each in results}).edges()
        assert 0 < (SweepReport(SHAPE, GPU, results, None, []).mean_speedup or 1) < math.inf
        json.dumps([asdict(each) | {"choice": to_entry(each.choice)} for each in results], allow_nan=False)
        saved.save()

    return attempt


def calibration(folder):
    change = _changing(folder, "calibration-1", "*/*")

    def attempt(rng):
        change(rng)
        found = _found(calibration_file.load(SETUP))
        assert split_rule(found).link_cost > 0 and 0 < found.cpu_bytes_per_s < math.inf

    return attempt
