"""The README and the docs, and the code samples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def samples(name, language):
    """A page's fenced blocks, for a pattern of their language."""
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[name].read_text(), re.S | re.M)


def python_samples(name):
    return samples(name, r"py\w*")


def scripts(name):
    """The samples that are not doctests."""
    return [sample for sample in python_samples(name) if not sample.lstrip().startswith(">>>")]
