"""Writes a static package index (PEP 503) that links to the files of all GitHub releases.

    gh api --paginate repos/OWNER/REPOSITORY/releases --jq '.[]' | python -m devtools.index FOLDER

The releases are the only state, so each index holds all earlier versions.
"""

import argparse
import html
import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# The name of a wheel or an sdist, in which the project has no hyphen.
_DISTRIBUTION = re.compile(r"(?P<project>[a-z0-9]\w*)-\d[\w.+!-]*\.(whl|tar\.gz)", re.ASCII)


def _links(releases: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, str]]:
    """For each project, the address of each of its files, with the hash that pip will verify."""
    projects: dict[str, dict[str, str]] = {}
    for asset in (asset for each in releases if not each["draft"] for asset in each["assets"]):
        name = asset["name"]
        if not (match := _DISTRIBUTION.fullmatch(name)):
            continue
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", asset.get("digest") or ""):
            raise ValueError(f"{name} has no SHA-256 digest")
        files = projects.setdefault(re.sub("_+", "-", match["project"]).lower(), {})
        if name in files:
            raise ValueError(f"{name} is in two releases")
        files[name] = f"{asset['browser_download_url']}#{asset['digest'].replace(':', '=')}"
    if not projects:
        raise ValueError("no published release has a wheel or an sdist")
    return projects


def _write_page(folder: Path, links: Mapping[str, str]) -> None:
    anchors = (
        f'<a href="{html.escape(address)}">{text}</a><br>'
        for text, address in sorted(links.items())
    )
    lines = ("<!DOCTYPE html>", f"<title>{html.escape(folder.name)}</title>", *anchors, "")
    folder.mkdir(parents=True)
    (folder / "index.html").write_text("\n".join(lines))


def write(folder: Path, releases: Iterable[Mapping[str, Any]]) -> None:
    """Creates `folder`, which must not exist. `releases` are as GitHub's REST API lists them."""
    projects = _links(releases)
    _write_page(folder, {project: f"{project}/" for project in projects})
    for project, files in projects.items():
        _write_page(folder / project, files)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m devtools.index",
        description="Write a package index. The input has one GitHub release a line, as JSON.",
    )
    parser.add_argument("folder", type=Path, help="where to write it; it must not exist")
    folder = parser.parse_args().folder
    try:
        write(folder, [json.loads(line) for line in sys.stdin if line.strip()])
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        sys.exit(f"The input must have one release a line, as JSON: {error!r}")
    except (OSError, ValueError) as error:
        sys.exit(f"No index was written: {error}")


if __name__ == "__main__":
    main()
