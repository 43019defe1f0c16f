import hashlib
import io
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from test_named import X, Y, write_cifar
from toys import everything, load_images

from robench import InputError
from robench.data import download

MEGABYTE = 2**20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if server.content is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        server.starts.append(start)
        length = server.lengths.pop(0) if server.lengths else len(server.content)
        if not length:
            return None
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(server.content) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(server.content) - 1}/{len(server.content)}")
        self.end_headers()
        return self.wfile.write(server.content[start : start + length])

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    """Stands in for every official address. It hangs up after each of `lengths` bytes in turn, and then works."""

    content, md5, resumes = None, None, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lengths, self.starts = [], []

    def offer(self, content):
        self.content, self.md5 = content, hashlib.md5(content).hexdigest()

    def handle_error(self, *_):
        pass  # a client that resumes drops its first answer


@pytest.fixture
def server(monkeypatch):
    official = download.official_files

    def local(name, part):
        return [
            file._replace(url=f"http://127.0.0.1:{server.server_port}/{file.url.rpartition('/')[2]}", md5=server.md5)
            for file in official(name, part)
        ]

    monkeypatch.setattr(download, "official_files", local)
    monkeypatch.setattr(random, "uniform", lambda *_: 0)  # the pause before a retry
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def svhn(server, tmp_path):
    arrays = {"X": X.transpose(1, 2, 3, 0), "y": Y[:, None], "padding": np.zeros(3 * MEGABYTE, np.uint8)}
    savemat(content := io.BytesIO(), arrays)
    server.offer(content.getvalue())
    return lambda: load_images("svhn", data_root=tmp_path)


def kept(root):
    return [path.name for path in root.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "mnist", "imagenette", "flowers102"])
def test_a_failed_download_says_where_the_files_go(tmp_path, server, name):
    with pytest.raises(InputError, match=f"cannot be downloaded .*404.*save http.* in {tmp_path}"):
        load_images(name, data_root=tmp_path)


def test_a_broken_transfer_goes_on_where_it_stopped(tmp_path, server, svhn):
    server.lengths = [0, MEGABYTE, MEGABYTE]
    assert svhn().labels.tolist() == Y.tolist()
    assert server.starts == [0, 0, MEGABYTE, 2 * MEGABYTE]
    assert kept(tmp_path) == ["test_32x32.mat"]
    (tmp_path / "usual").touch()
    assert (tmp_path / "test_32x32.mat").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_later_run_resumes_even_after_one_with_no_answer(tmp_path, server, svhn):
    for server.lengths in ([MEGABYTE] + [0] * 9, [0] * 9):
        with pytest.raises(InputError, match=r"cannot be downloaded .*try again"):
            svhn()
        assert not (tmp_path / "test_32x32.mat").exists()
    server.lengths = []
    assert svhn().labels.tolist() == Y.tolist()
    assert server.starts[-1] == MEGABYTE


def test_a_server_that_cannot_resume_is_asked_for_the_whole_file(server, svhn):
    server.resumes, server.lengths = False, [MEGABYTE]
    with pytest.raises(InputError, match="try again"):
        svhn()
    assert svhn().labels.tolist() == Y.tolist()


def test_only_a_whole_download_is_kept(tmp_path, server):
    write_cifar(tmp_path, "cifar-10-batches-py", "test_batch", "batches.meta", "")
    archive = Path(shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, "cifar-10-batches-py"))
    server.offer(whole := archive.read_bytes())
    root = tmp_path / "root"
    for server.content in (b"<html>Sign in</html>", whole[:-9]):
        with pytest.raises(InputError, match="wrong checksum"):
            load_images("cifar10", data_root=root)
        assert not kept(root)
    for server.content in (whole, None):
        assert everything(load_images("cifar10", data_root=root)).shape == (6, 3, 32, 32)
