"""Damage inside a checksum, which would otherwise stop nearly every mutant at the door."""

import io
import json
import re
import zipfile
import zlib

import numpy as np

from fuzz.mutations import FLOATS, INTEGERS, damaged_bytes, pick

JSON_VALUES = [*INTEGERS, *FLOATS, 2**70, None, True, "", "int4", "bool", "resource", [], [-1], {}]


def damaged_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = pick(rng, list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = damaged_json(rng, value[key])
        return value
    return pick(rng, JSON_VALUES)


def damaged_archive(rng, data):
    if rng.random() < 0.2:
        return damaged_bytes(rng, data)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if rng.random() < 0.7:
        manifest = json.loads(np.load(io.BytesIO(members["manifest.npy"])).tobytes())
        text, saved = json.dumps(damaged_json(rng, manifest)).encode(), io.BytesIO()
        np.save(saved, np.frombuffer(text, np.uint8))
        members["manifest.npy"] = saved.getvalue()
    else:
        name = pick(rng, list(members))
        members[name] = damaged_bytes(rng, members[name])
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return result.getvalue()


def signed(log):
    """Each line gets the right CRC after its asterisk."""
    return re.sub(rb"(MTG1.*?) \*\w*", lambda m: b"%s *%08x" % (m[1], zlib.crc32(m[1])), log)


def damaged_log(rng, log):
    words = re.split(rb"( |\n)", log)
    for _ in range(rng.integers(1, 4)):
        choices = [pick(rng, words), b"%d" % pick(rng, INTEGERS), b"error", b"ff" * 9]
        words[rng.integers(len(words))] = pick(rng, choices)
    return signed(b"".join(words)) if rng.random() < 0.8 else damaged_bytes(rng, log)
