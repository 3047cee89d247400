"""`attnzoo data`, against a server on loopback."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import cv2
import pytest

import restorers
from restorers.data.catalogue import DATASETS


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNZOO_DATA", str(tmp_path / "my données"))
    return tmp_path / "my données"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site = SimpleNamespace(files={}, asked=[], cut=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path)
            body = site.files.get(self.path[1:])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body[: len(body) - site.cut] if body else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        site.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        httpd.shutdown()


@pytest.fixture
def set5(photo):
    return {f"Set5_HR/{n}.png": cv2.imencode(".png", photo(n))[1].tobytes() for n in range(5)}


def tarred(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return buffer.getvalue()


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return sorted(path.relative_to(folder).as_posix() for path in files)


def test_a_set_is_fetched_once_and_then_has_a_name(cli, root, server, set5):
    assert "attnzoo data Set5" in cli("eval", "bicubic", "--scale", 2, "--data", "Set5").err
    server.files["Set5_HR.tar.gz"] = tarred(set5 | {"Set5_HR/._0.png": b"macOS", "run.sh": b""})
    for _ in range(2):
        assert cli("data", "set5", "--mirror", server.url).status == 0
    assert server.asked == ["/Set5_HR.tar.gz"]
    assert files_in(root) == [f"Set5/{n}.png" for n in range(5)]
    scores = json.loads(cli("eval", "bicubic", "--scale", 2, "--data", "Set5", "--json").out)
    assert len(scores["sets"][0]["images"]) == 5
    states = {row["set"]: row["state"] for row in json.loads(cli("data", "--json").out)}
    assert [states[name] for name in ("Set5", "Set14", "DPDD")] == [
        "here",
        "to download",
        "by hand",
    ]


def test_sets_in_one_archive_share_its_download(root, server):
    names = [f"top/testsets/Set12/{n}.png" for n in range(12)]
    names += [f"top/testsets/{s}/{s}{n}.png" for s in ("CBSD68", "BSD68") for n in range(68)]
    server.files[DATASETS["Set12"].parts[0].file_name] = zipped(names)
    folders = restorers.download(["Set12", "BSD68"], mirror=server.url)
    assert [len(files_in(folder)) for folder in folders.values()] == [12, 68]
    assert len(server.asked) == 1 and len(files_in(root)) == 80


def test_an_archives_paths_and_links_put_nothing_outside_the_set(tmp_path, root, server, set5):
    outside = tmp_path / "outside"
    outside.mkdir()
    places = ["../../../outside/a.png", f"{outside}/b.png", "link/c.png", "d.png", "e.png"]
    links = [("link", str(outside)), ("d.png", str(outside / "d.png"))]
    server.files["Set5_HR.tar.gz"] = tarred(dict(zip(places, set5.values(), strict=True)), links)
    restorers.download("Set5", mirror=server.url)
    assert files_in(tmp_path) == [f"{root.name}/Set5/{name}.png" for name in "abcde"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "404"),
        ("dropped", "could not download"),
        ("web page", "not the archive expected"),
        ("cut short", "not the archive expected"),
        ("too few", "4 of the dataset's 5"),
        ("too many", "more images"),
        ("too large", "larger than"),
    ],
)
def test_a_failure_leaves_nothing_and_the_next_try_works(
    cli, root, server, set5, monkeypatch, fault, message
):
    whole = tarred(set5)
    server.cut = 100 if fault == "dropped" else 0
    server.files["Set5_HR.tar.gz"] = {
        "missing": None,
        "web page": b"<html>Please sign in</html>",
        "cut short": whole[: len(whole) // 2],
        "too few": tarred(dict(list(set5.items())[1:])),
        "too many": tarred(set5 | {"extra.png": b""}),
    }.get(fault, whole)
    with monkeypatch.context() as patched:
        if fault == "too large":
            patched.setattr("restorers.data.downloads.LARGEST_FILE", 100)
        done = cli("data", "Set5", "--mirror", server.url)
    assert done.status == 1 and message in done.err.splitlines()[-1]
    assert files_in(root) == [] and not (root / "Set5").exists()
    server.cut, server.files["Set5_HR.tar.gz"] = 0, whole
    assert cli("data", "Set5", "--mirror", server.url).status == 0


@pytest.mark.parametrize("fault", ["missing", "web page", "not in the folder"])
def test_a_dead_address_stops_no_other_dataset(cli, tmp_path, root, server, set5, fault):
    server.files["Flickr2K.tar"] = b"<html>Moved</html>" if fault == "web page" else None
    server.files["Set5_HR.tar.gz"] = tarred(set5)
    (tmp_path / "Set5_HR.tar.gz").write_bytes(tarred(set5))
    mirror = tmp_path if fault == "not in the folder" else server.url
    done = cli("data", "Flickr2K", "Set5", "Kodak24", "--mirror", mirror)
    assert done.status == 1 and files_in(root) == [f"Set5/{n}.png" for n in range(5)]
    error = done.err.splitlines()[-1]
    assert error.startswith("error: Flickr2K: ") and error.endswith("Ready: Set5.")
    assert "from https://huggingface.co/datasets/yangtao9009/Flickr2K" in error
    assert "Kodak24: " in error and str(root / "Kodak24") in error


def test_a_known_checksum_is_checked_and_a_users_archive_is_kept(tmp_path, root, monkeypatch):
    parts = []
    for part in DATASETS["DIV2K"].parts:
        archive = zipped(f"{part.folder}/{n:04}.png" for n in range(part.count))
        (tmp_path / part.file_name).write_bytes(archive)
        parts.append(replace(part, md5=hashlib.md5(archive).hexdigest()))
    with pytest.raises(ValueError, match="its MD5 is"):
        restorers.download("DIV2K", mirror=tmp_path)
    monkeypatch.setitem(DATASETS, "DIV2K", replace(DATASETS["DIV2K"], parts=tuple(parts)))
    folder = restorers.download("DIV2K", mirror=tmp_path)["DIV2K"]
    assert [len(files_in(folder / part.folder)) for part in parts] == [800, 100]
    assert len(list(tmp_path.glob("*.zip"))) == 2


def test_other_names_say_what_to_do_before_anything_is_fetched(cli, root, server):
    assert "manga109.org" in cli("data", "Set5", "Manga109", "--mirror", server.url).err
    assert "Urban100" in cli("data", "Urban10", "--mirror", server.url).err
    assert server.asked == []
