import gzip
import hashlib
import http.server
import threading

import pytest
import torch

from fastops.data import DataError, cifar, mnist, read_cifar10, read_mnist
from tests.data.samples import archive_of, cifar_files, idx_bytes, mnist_files, striped, write

pytestmark = pytest.mark.filterwarnings("ignore:.*where an official batch has")

DIGITS, PHOTOS = striped(12, 1, 28), striped(10, 3, 32)
MNIST, CIFAR = mnist_files(*DIGITS), cifar_files(*PHOTOS)
IMAGES, LABELS, BATCH = "train-images-idx3-ubyte", "train-labels-idx1-ubyte", "data_batch_3.bin"
ARCHIVE = archive_of(CIFAR)
TAR = gzip.decompress(ARCHIVE)


def flipped_bit(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda data: gzip.compress(gzip.compress(data))])
@pytest.mark.parametrize(
    "rename",
    [str, "{}.gz".format, "MNIST/raw/{}".format, "{0}/{0}".format, lambda name: name.replace("-idx", ".idx")],
)
def test_mnist_as_people_keep_it(tmp_path, pack, rename):
    write(tmp_path, {rename(name): pack(data) for name, data in MNIST.items()})
    torch.testing.assert_close([read_mnist(tmp_path), read_mnist(str(tmp_path), "test")], [DIGITS] * 2)


@pytest.mark.parametrize(
    ("files", "inner"),
    [
        (CIFAR, ""),
        ({f"cifar-10-batches-bin/{name}": data for name, data in CIFAR.items()}, ""),
        ({cifar.ARCHIVE: ARCHIVE}, ""),
        ({"renamed.tgz": ARCHIVE}, "renamed.tgz"),
        ({"cifar-10-binary.tar": TAR}, ""),
        ({"cifar-10-binary.tgz": ARCHIVE}, ""),
        ({"copy (1).TAR": TAR}, "copy (1).TAR"),
        ({"cifar-10-binary.tar.gz.1": ARCHIVE}, "cifar-10-binary.tar.gz.1"),
        ({cifar.ARCHIVE: TAR}, ""),
        ({cifar.ARCHIVE: gzip.compress(ARCHIVE)}, ""),
    ],
)
def test_cifar_as_people_keep_it(tmp_path, files, inner):
    folder = write(tmp_path, files) / inner
    torch.testing.assert_close([read_cifar10(folder), read_cifar10(folder, "test")], [PHOTOS] * 2)


def test_the_splits_come_from_their_own_files(tmp_path):
    write(
        tmp_path, {**MNIST, **CIFAR, "t10k-labels-idx1-ubyte": idx_bytes(9 - DIGITS[1]), "test_batch.bin": CIFAR[BATCH]}
    )
    assert torch.equal(read_mnist(tmp_path, "test")[1], 9 - read_mnist(tmp_path)[1])
    assert read_cifar10(tmp_path, "test")[1].tolist() == [4, 5]


def test_a_batch_cut_between_records_is_noticed(tmp_path):
    with pytest.warns(UserWarning, match=r"test_batch\.bin: 10 records, where an official batch has 10,000"):
        read_cifar10(write(tmp_path, CIFAR), "test")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        (IMAGES, b"", "it is empty"),
        (IMAGES, MNIST[IMAGES][:3], "truncated: it ends within its header"),
        (IMAGES, MNIST[IMAGES][:-1], "truncated: it has 9,423 bytes"),
        (IMAGES, MNIST[IMAGES] + b"\n", "too long"),
        (IMAGES, gzip.compress(MNIST[IMAGES])[:-9], "truncated: its gzip stream"),
        (IMAGES, flipped_bit(gzip.compress(MNIST[IMAGES]), 999), "damaged gzip data"),
        (IMAGES, b"<!DOCTYPE html><title>403</title>", "a web page"),
        (IMAGES, b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (IMAGES, MNIST[LABELS], "rank 1; expected images"),
        (IMAGES, idx_bytes(torch.zeros(0, 28, 28)), "an empty array"),
        (LABELS, idx_bytes(DIGITS[1][1:]), "11 labels, but train-images-idx3-ubyte has 12 images"),
        (LABELS, idx_bytes(DIGITS[1] + 2), "record 8 has the label 10"),
        (BATCH, b"", "it is empty"),
        (BATCH, b"\x80\x02}q\x01", "not a batch of CIFAR-10's binary version"),
        (BATCH, CIFAR[BATCH][:-1], "truncated .* within record 1"),
        (BATCH, CIFAR[BATCH] + b"\x0a" * 3073, "record 2 has the label 10"),
        (cifar.ARCHIVE, ARCHIVE[:-2000], "truncated"),
        (cifar.ARCHIVE, flipped_bit(ARCHIVE, len(ARCHIVE) - 6), "damaged gzip data"),
        (cifar.ARCHIVE, gzip.compress(b"text" * 999), "not a whole tar archive"),
        (cifar.ARCHIVE, archive_of({"data_batch_1": b"1"}), "holds no data_batch_1.bin"),
        (cifar.ARCHIVE, b"<!DOCTYPE html><title>403</title>", "a web page"),
        ("cifar-10-binary.tar", TAR[:9000], "not a whole tar archive"),
        ("cifar-10-binary.tar", b"", "it is empty"),
        ("cifar-10-python.tar", b"", "Python version"),
        ("cifar-10-python.tar.gz", b"", "Python version"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, data, cause):
    write(tmp_path, {**MNIST, **(CIFAR if name == BATCH else {}), name: data})
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        (read_mnist if name in MNIST else read_cifar10)(tmp_path)
    assert (tmp_path / name).read_bytes() == data


@pytest.mark.parametrize("read", [read_mnist, read_cifar10])
@pytest.mark.parametrize(
    ("inner", "cause"), [("", "it holds no "), ("absent", "no such folder"), ("file", "not a folder")]
)
def test_a_missing_data_set(tmp_path, read, inner, cause):
    with pytest.raises(DataError, match=f"{inner}: {cause}"):
        read(write(tmp_path, {"file": b""}) / inner)
    with pytest.raises(ValueError, match="split is 'valid'"):
        read(tmp_path, "valid")


@pytest.fixture
def mirror(monkeypatch):
    """A server on the loopback address, whose files the readers take for the official ones."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(name := self.path[1:])
            if name not in server.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(server.files[name]) + server.bytes_withheld)
            self.end_headers()
            self.wfile.write(server.files[name])

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.files = {cifar.ARCHIVE: ARCHIVE, **{f"{name}.gz": gzip.compress(data) for name, data in MNIST.items()}}
    server.requests, server.bytes_withheld, server.url = [], 0, f"http://127.0.0.1:{server.server_port}"
    checksums = {name.removesuffix(".gz"): hashlib.sha256(data).hexdigest() for name, data in server.files.items()}
    monkeypatch.setattr(mnist, "SHA256", checksums)
    monkeypatch.setattr(cifar, "SHA256", checksums["cifar-10-binary.tar"])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    with server:
        yield server
        server.shutdown()


@pytest.mark.parametrize(("read", "expected", "count"), [(read_mnist, DIGITS, 2), (read_cifar10, PHOTOS, 1)])
def test_downloads_once_and_only_on_request(tmp_path, mirror, read, expected, count):
    folder = tmp_path / "new" / "folder"
    with pytest.raises(DataError, match="ask for a download"):
        read(folder, mirror=mirror.url)
    for _ in range(2):
        torch.testing.assert_close(read(folder, download=True, mirror=mirror.url), expected)
    assert len(mirror.requests) == len(list(folder.iterdir())) == count


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (lambda server: server.files.clear(), "404"),
        (lambda server: server.files.update({cifar.ARCHIVE: ARCHIVE + b" "}), "has the SHA-256 [0-9a-f]{64}; expected"),
        (lambda server: setattr(server, "bytes_withheld", 7), "cut off 7 bytes before its end"),
    ],
)
def test_a_failed_download_leaves_nothing(tmp_path, mirror, sabotage, cause):
    sabotage(mirror)
    with pytest.raises(DataError, match=f"{cifar.ARCHIVE}: .*{cause}"):
        read_cifar10(tmp_path, download=True, mirror=mirror.url)
    assert not list(tmp_path.iterdir())


def test_a_download_never_replaces_a_file(tmp_path, mirror):
    write(tmp_path, {cifar.ARCHIVE: ARCHIVE[:500]})
    with pytest.raises(DataError, match="truncated"):
        read_cifar10(tmp_path, download=True, mirror=mirror.url)
    assert not mirror.requests
