"""The package index, as pip uses it from a local server. `nox -s test-installs` runs this."""

import functools
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from installed.sites import write_wheel

from llm_kernels import __version__

from .host import DIST, ROOT

# No index or folder but those that a test names.
ONLY_NAMED = {"PIP_CONFIG_FILE": "/dev/null", "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}


def run_index(folder, lines):
    command = [sys.executable, "-m", "devtools.index", folder]
    return subprocess.run(command, input=lines, cwd=ROOT, capture_output=True, text=True)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Site:
    def __init__(self, folder, address):
        self.folder, self.address = folder, address

    def release(self, tag, *files, draft=False):
        """Serves these files, and returns the line by which GitHub would list them."""
        (self.folder / tag).mkdir()
        assets = [
            {
                "name": file.name,
                "digest": f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}",
                "browser_download_url": f"{self.address}/{tag}/{file.name}",
            }
            for file in files
        ]
        for file in files:
            shutil.copy(file, self.folder / tag)
        return json.dumps({"draft": draft, "assets": assets}) + "\n"

    def index(self, name, *releases):
        done = run_index(self.folder / name, "".join(releases))
        assert (done.returncode, done.stderr) == (0, "")
        return f"{self.address}/{name}/"


@pytest.fixture
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    handler = functools.partial(QuietHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield Site(folder, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture
def ours(site, tmp_path):
    """An index of the built packages, an earlier release and a later draft."""
    return site.index(
        "simple",
        site.release("draft", write_wheel(tmp_path, "kernels", "99", ""), draft=True),
        site.release("current", *DIST.iterdir(), ROOT / "LICENSE"),
        site.release("earlier", write_wheel(tmp_path, "kernels", "0.0.1", "")),
    )


def install(venv, *arguments, status=0):
    return venv.pip("install", "--no-cache-dir", *arguments, status=status, **ONLY_NAMED)


def test_pip_installs_the_newest_release_or_an_earlier_one(venv, ours):
    install(venv, "--index-url", ours, "kernels==0.0.1")
    assert venv.version_of("kernels") == "0.0.1"
    install(venv, "--index-url", ours, "--upgrade", "kernels[cpu]")
    assert venv.version_of("kernels") == __version__
    venv.check()


def test_pip_refuses_a_changed_file(venv, site, ours):
    with next(site.folder.glob("current/kernels_cpu-*.whl")).open("ab") as wheel:
        wheel.write(b"\0")
    text = install(venv, "--index-url", ours, "kernels[cpu]", status=1)
    assert "DO NOT MATCH THE HASHES" in text


@pytest.mark.parametrize(("theirs", "chosen"), [("0.19", __version__), ("50", "50")])
def test_beside_another_index_the_higher_version_wins(venv, site, ours, tmp_path, theirs, chosen):
    other = site.index(
        "other", site.release("theirs", write_wheel(tmp_path, "kernels", theirs, ""))
    )
    install(venv, "--index-url", other, "--extra-index-url", ours, "kernels[cpu]")
    assert venv.version_of("kernels") == chosen


def test_another_kernels_that_is_installed_stays(venv, ours, tmp_path):
    install(venv, "--no-index", write_wheel(tmp_path, "kernels", "0.19", ""))
    install(venv, "--index-url", ours, "kernels[cpu]")
    assert "llm" not in venv.pip("list")
    install(venv, "--index-url", ours, "llm-kernels[cpu]")
    assert "`import kernels` gives another package" in venv.check()


def test_bad_releases_are_refused_before_anything_is_written(site, tmp_path):
    good = site.release("v1", write_wheel(tmp_path, "kernels", "1", ""))
    refusals = {
        "": "no published release has a wheel",
        good * 2: "kernels-1-py3-none-any.whl is in two releases",
        good.replace("sha256:", "md5:"): "kernels-1-py3-none-any.whl has no SHA-256 digest",
        '{"message": "Not Found"}': "must have one release a line",
        f"[{good.strip()}]": "must have one release a line",
        "<html>": "must have one release a line",
    }
    for lines, message in refusals.items():
        done = run_index(tmp_path / "simple", lines)
        assert done.returncode == 1
        assert message in done.stderr
        assert not (tmp_path / "simple").exists()


def test_an_existing_folder_is_left_alone(site, tmp_path):
    release = site.release("v1", write_wheel(tmp_path, "kernels", "1", ""))
    (tmp_path / "index.html").write_text("mine")
    done = run_index(tmp_path, release)
    assert (done.returncode, (tmp_path / "index.html").read_text()) == (1, "mine")
    assert "File exists" in done.stderr
