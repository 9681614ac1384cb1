"""Against a server that each test starts on loopback."""

import collections
import contextlib
import csv
import gzip
import http.server
import socket
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest

from resnet.config.data import DownloadSettings
from resnet.errors import UserError
from resnet.prepare.download import download
from tests.data_support import built, picture
from tests.support import environment, run_resnet

DIRECT = {"no_proxy": "*", "NO_PROXY": "*"}


def picture_at(path):
    return picture(zlib.crc32(path.encode()))


class Handler(http.server.BaseHTTPRequestHandler):
    """The first part of the path chooses how to behave."""

    def do_GET(self):
        self.server.requests[self.path].append(time.monotonic())
        with contextlib.suppress(ConnectionError):
            getattr(self, f"serve_{self.path.split('/')[1]}", self.serve_ok)()

    def log_message(self, *_):
        pass

    def reply(self, body=b"", code=200, **headers):
        self.send_response(code)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def serve_ok(self):
        self.reply(picture_at(self.path))

    def serve_gif(self):
        self.reply(picture(kind="GIF"), Content_Type="text/plain")

    def serve_404(self):
        self.reply(picture(), 404)

    def serve_500(self):
        self.reply(code=500)

    def serve_html(self):
        self.reply(b"<html>Gone</html>", Content_Type="image/jpeg")

    def serve_short(self):
        self.reply(picture()[:300], Content_Length=len(picture()))

    def serve_cut(self):
        self.reply(picture(size=(99, 99))[:-200], Content_Length=None)

    def serve_drip(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if "body" in self.path else b"X: "))
        while not self.server.done.wait(0.05):
            self.wfile.write(b"x")

    def serve_endless(self):
        self.reply(Content_Length=None)
        while not self.server.done.is_set():
            self.wfile.write(bytes(65536))

    def serve_packed(self):
        self.reply(gzip.compress(bytes(5_000_000)), Content_Encoding="gzip")

    def serve_to(self):
        self.reply(code=302, Location=self.path.partition("?")[2] or self.path)

    def serve_same(self):
        self.reply(picture(kind="PNG"))

    def serve_busy(self):
        if len(self.server.requests[self.path]) > 1:
            return self.serve_ok()
        self.reply(code=429, Retry_After=self.path.split("/")[2])

    def serve_slow(self):
        self.server.active.append(self)
        self.server.most_active = max(self.server.most_active, len(self.server.active))
        time.sleep(0.1)
        self.server.active.remove(self)
        self.serve_ok()

    def serve_held(self):
        self.server.done.wait()
        self.serve_ok()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    for name, value in DIRECT.items():
        monkeypatch.setenv(name, value)
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with Server(("127.0.0.1", 0), Handler) as started:
        started.requests, started.done = collections.defaultdict(list), threading.Event()
        started.active, started.most_active = [], 0
        started.url = f"http://127.0.0.1:{started.server_port}"
        threading.Thread(target=started.serve_forever, args=[0.01]).start()
        yield started
        started.done.set()
        started.shutdown()


@pytest.fixture
def files(server, tmp_path):
    """Write the URL list, with line N labelled N:1, and return the three settings that name files."""

    def write(paths):
        urls = [server.url + path if path.startswith("/") else path for path in paths]
        (tmp_path / "urls.txt").write_text("".join(f"{url}\t{number}:1\n" for number, url in enumerate(urls)))
        return {"url_list": tmp_path / "urls.txt", "im_list": tmp_path / "list.txt", "save_dir": tmp_path / "images"}

    return write


def statuses(named, **settings):
    counts = download(DownloadSettings(**named, **settings))
    with Path(f"{named['im_list']}.status.csv").open() as file:
        found = [row["status"] for row in csv.DictReader(file)]
    assert counts == collections.Counter(found)
    return found


def stored(named):
    """The content of each listed file, after checking that there is no other."""
    paths = [named["save_dir"] / line.split("\t")[0] for line in named["im_list"].read_text().splitlines()]
    assert {path for path in named["save_dir"].rglob("*") if path.is_file() and path.suffix != ".jsonl"} == set(paths)
    return [path.read_bytes() for path in paths]


def test_pictures_are_stored_as_served_under_names_of_our_own(files, server, tmp_path):
    paths = ["/a/x.jpg", "/b/x.jpg", "/a/x.jpg?size=2", "/a/..%2F..%2F..%2Fx.jpg", f"/a/{'long' * 99}", "/a/x.jpg"]
    named = files([*paths, "/gif/x.jpg", "/to/1?/moved/x.jpg"])
    assert statuses(named) == ["ok"] * 8
    assert stored(named) == [*map(picture_at, paths), picture(kind="GIF"), picture_at("/moved/x.jpg")]
    assert len(server.requests["/a/x.jpg"]) == 1
    assert built(named["im_list"], tmp_path / "out", images=named["save_dir"]).label_counts().tolist() == [1] * 8


def test_dead_and_lying_urls_each_get_a_status(files, tmp_path):
    (tmp_path / "local.jpg").write_bytes(picture())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        expected = {
            "/404/": "not_found",
            "/500/": "server_error",
            "/html/": "not_an_image",
            "/short/": "cut_short",
            "/cut/": "not_an_image",
            "/endless/": "too_large",
            "/packed/": "too_large",
            "/to/itself": "http_error",
            f"/to/?file://{tmp_path}/local.jpg": "bad_url",
            f"file://{tmp_path}/local.jpg": "bad_url",
            "http://[": "bad_url",
            f"http://127.0.0.1:{silent.getsockname()[1]}/": "unreachable",
            "/ok/": "ok",
        }
        named = files(expected)
        assert statuses(named, retries=1, max_megabytes=1) == list(expected.values())
    assert stored(named) == [picture_at("/ok/")]


def test_a_drip_of_body_or_headers_ends_at_the_deadline(files):
    assert statuses(files(["/drip/body", "/drip/headers"]), timeout=0.4) == ["timeout"] * 2


@pytest.mark.parametrize("path", ["/to/{}?/same/gone.png", "/same/{}.jpg", "/to/{0}?/ok/{0}/photo_unavailable.png"])
def test_placeholders_count_as_missing(files, server, path):
    named = files([*map(path.format, range(20)), "/to/real?/ok/1"])
    for _ in ("first run", "resumed"):
        assert statuses(named) == ["placeholder"] * 20 + ["ok"]
        assert stored(named) == [picture_at("/ok/1")]
    assert len(server.requests[path.format(0)]) == 1
    assert statuses(named, placeholder_copies=0, retry_failed=True) == ["ok"] * 21


def test_a_busy_host_is_left_alone_for_as_long_as_it_asks(files, server):
    assert statuses(files(["/busy/1", "/ok/"]), per_host=1) == ["ok", "ok"]
    refused, retried = server.requests["/busy/1"]
    assert min(retried, server.requests["/ok/"][0]) - refused >= 1
    assert statuses(files(["/busy/86400", "/ok/2"]), per_host=1) == ["throttled"] * 2


def test_the_limit_for_each_host_holds(files, server):
    assert statuses(files([f"/slow/{n}" for n in range(12)]), num_threads=8, per_host=3) == ["ok"] * 12
    assert 2 <= server.most_active <= 3


def test_a_second_run_fetches_only_what_is_lost_or_may_have_changed(files, server):
    named = files(["/ok/1", "/ok/2", "/404/", "/500/"])
    statuses(named, retries=0)
    (named["save_dir"] / named["im_list"].read_text().split()[0]).write_bytes(b"")
    assert statuses(named, retries=0) == ["ok", "ok", "not_found", "server_error"]
    assert [len(server.requests[path]) for path in ("/ok/1", "/ok/2", "/404/", "/500/")] == [2, 1, 1, 2]


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";", " \t"])
def test_url_lists_as_people_save_them(files, server, separator):
    named = files([])
    text = f"# mine\r\n\r\n{server.url}/ok/a,b c.jpg{separator}3:1{separator}4:0.5\r\n"
    named["url_list"].write_bytes(text.encode("utf-16"))
    assert statuses(named) == ["ok"]
    assert stored(named) == [picture_at("/ok/a,b%20c.jpg")]
    assert named["im_list"].read_text().split("\t", 1)[1].replace(separator, "\t") == "3:1\t4:0.5\n"


def test_the_url_list_may_be_in_a_named_encoding(files, server):
    named = files([])
    named["url_list"].write_bytes(f"{server.url}/ok/я.jpg\t3:1\n".encode("cp1251"))
    assert statuses(named, encoding="cp1251") == ["ok"]
    assert stored(named) == [picture_at("/ok/%D1%8F.jpg")]


def test_the_url_list_is_never_overwritten(files):
    named = files(["/ok/"])
    with pytest.raises(UserError, match="is the URL list"):
        statuses({**named, "im_list": named["url_list"]})


@pytest.mark.slow
def test_a_killed_download_resumes_on_two_ranks(files, server):
    paths = [*(f"/ok/{n}" for n in range(8)), *(f"/held/{n}" for n in range(8))]
    named = files(paths)
    flags = ["data", "download", *(f"--{name}={path}" for name, path in named.items()), "--num_threads=1"]
    with subprocess.Popen([sys.executable, "-m", "resnet", *flags], env=environment(**DIRECT)) as first:
        while "/held/0" not in server.requests:
            assert first.poll() is None
            time.sleep(0.01)
        first.kill()
    server.done.set()
    assert "16 URLs: 16 ok" in run_resnet(*flags, ranks=2, env=DIRECT).stdout
    assert stored(named) == list(map(picture_at, paths))
    assert [len(server.requests[path]) for path in paths] == [1] * 8 + [2] + [1] * 7


@pytest.mark.parametrize(
    ("failing", "limit", "status"), [("/404/", 0.05, 2), ("/500/", 0.05, 75), ("/404/", 0.25, 0), ("/500/", 0.25, 0)]
)
def test_the_status_tells_of_too_many_failures_and_the_list_is_kept(files, failing, limit, status):
    named = files(["/ok/1", "/ok/2", "/ok/3", failing])
    flags = [f"--{name}={path}" for name, path in named.items()]
    run_resnet("data", "download", *flags, "--retries=0", f"--max_rejects={limit}", status=status, env=DIRECT)
    assert len(stored(named)) == 3


def test_a_higher_limit_fetches_what_was_too_large(files):
    named = files(["/ok/1"])
    assert statuses(named, max_megabytes=1e-5) == ["too_large"]
    assert statuses(named) == ["ok"]
