"""An MkDocs hook, which makes a search for a public name give that name's reference entry first.

The theme matches a query against the starts of words, and prefers rare words. So by itself it puts
`gpu_device` before `gpu`, and never finds `fl.gpu` under the title `gpu`. Here each entry gets
hidden words that start with its name. All are equally rare, and an entry has more of them than any
whose name continues its own.
"""

import json
from pathlib import Path

ANCHOR = "#fluxlike."
BOOST = 2000  # a title's is 1000. With more, the `a` in a phrase would find `AlphaDropout` first


def spellings(path):
    """What a reader may type for `models.llama` or `Trainer.fit`."""
    owner, _, name = path.rpartition(".")
    names = {path, name} if owner.islower() else {path}  # only a module's name can be left out
    return {f"{prefix}{name}".lower() for prefix in ("", "fl.", "fluxlike.") for name in names}


def word_counts(names):
    counts = {}
    for name in sorted(names, key=len, reverse=True):
        counts[name] = 1 + max((n for x, n in counts.items() if x.startswith(name)), default=0)
    return counts


def on_post_build(config):
    file = Path(config.site_dir, "search", "search_index.json")
    index = json.loads(file.read_text())
    entries = [entry for entry in index["docs"] if ANCHOR in entry["location"]]
    names = [spellings(entry["location"].partition(ANCHOR)[2]) for entry in entries]
    counts = word_counts(set().union(*names))
    for entry, own in zip(entries, names, strict=True):
        entry["names"] = " ".join(f"{x}#{i}" for x in sorted(own) for i in range(counts[x]))
    index["config"]["fields"]["names"] = {"boost": BOOST}
    file.write_text(json.dumps(index, separators=(",", ":")))
