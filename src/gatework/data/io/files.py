"""Opens a path or standard input as decompressed bytes within the size limits, and detects its encoding."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pyarrow as pa

from gatework.data.tabular.table import format_list
from gatework.errors import DataError

MAX_BYTES = 4 << 30
# No real table compresses this much, so a decompression bomb is refused long before it reaches MAX_BYTES.
MAX_EXPANSION, EXPANSION_FREE_BYTES = 200, 128 << 20
_BLOCK_BYTES, _DETECTION_BYTES = 1 << 22, 1 << 23
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
# charset_normalizer scores `£15` higher as Shift JIS than as cp1252, so byte patterns narrow the candidates.
_NON_LATIN_BYTES = re.compile(rb"[\xa1-\xfe]{4}|[\x81-\x83\x8b-\x90]")
_NON_LATIN_ENCODINGS = ["cp949", "cp932", "gbk", "cp1251", "cp1253"]
_LATIN_ENCODINGS = ["euc_kr", "cp1252"]
# Signs of the misreadings that it scores as perfect. Greek competes only to be refused.
_MOJIBAKE = {
    "cp1252": r"[Ÿý]|[a-z][¹¿]|[³ì][a-z]|[ÂÃ][\xa0-\xbf]|â€",  # from cp1250, cp1254 or UTF-8
    "cp1251": r"[ЃЉЊЌЋЏќџ]",  # from cp1250 or Shift JIS
    "cp949": r"\A(?:[\0-\x7f]*+.){0,15}?[\0-\x7f]*+[\u4e00-\u9fff]",  # early Hanja, from GBK
    "cp1253": "",
}
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}  # xlsx, xlsb and ods
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@contextmanager
def open_binary(source: str | os.PathLike[str], limit_size: bool = True) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the byte stream and its display name. A failure to read or decode becomes a DataError."""
    name = "standard input" if source == "-" else Path(source).name or os.fspath(source)
    try:
        with ExitStack() as stack:
            if not peek_bytes(stream := _open_decompressed(source, name, stack, limit_size)):
                raise DataError(f"{name} is empty.")
            yield stream, name
    except FileNotFoundError:
        is_text = isinstance(source, str) and " " in source and not re.search(r"[/\\]|\.\w+$", source)
        remedy = " A string is a path: pass a text in a list, or on standard input." * is_text
        raise DataError(f"There is no file {os.fspath(source)!r}.{remedy}") from None
    except UnicodeError as error:
        raise DataError(f"{name} cannot be decoded ({error}). Specify `encoding`.") from None
    except _READ_ERRORS as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def detect_encoding(stream: IO[bytes], prior: str | None = None) -> str:
    """The stream's encoding. If `prior`, a run's encoding, is a code page, it is the only one considered."""
    head = stream.read(_DETECTION_BYTES) + stream.readline(_BLOCK_BYTES)
    head += stream.read(-len(head) % 4 if head.startswith(b"\xff\xfe") else 0)  # the rest of a wide newline
    text = head.decode(errors="ignore")
    invalid_count = len(head) - len(text.encode())
    multibyte_count = len(text) - len(text.encode("ascii", "ignore"))
    if invalid_count < max(multibyte_count, 1) and not head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf_8"  # valid, or mostly valid: decoding then raises at the damaged byte
    candidates = _NON_LATIN_ENCODINGS if _NON_LATIN_BYTES.search(head) else _LATIN_ENCODINGS
    if prior and not codecs.lookup(prior).name.startswith(("utf", "ascii")):
        candidates = [codecs.lookup(prior).name]
    match = charset_normalizer.from_bytes(
        head, threshold=1, cp_isolation=["utf_16", "utf_32", *candidates], preemptive_behaviour=False
    ).best()
    encoding = match.encoding.replace("euc_kr", "cp949") if match else ""
    if not match or (len(candidates) > 1 and re.search(_MOJIBAKE.get(encoding, r"\A\Z"), str(match))):
        raise UnicodeError("it is not UTF-8, and its bytes do not determine a code page")
    return encoding


def peek_bytes(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    prefix = stream.read(8)
    stream.seek(0)
    return prefix


def _open_decompressed(
    source: str | os.PathLike[str], name: str, stack: ExitStack, limit_size: bool
) -> IO[bytes]:
    """The decompressed bytes, as a seekable stream."""
    stream = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).expanduser().open("rb"))
    max_bytes = MAX_BYTES if limit_size else sys.maxsize
    if source == "-" or not stream.seekable():
        stream = _spool_stream(stream, name, max_bytes, stack)
    size = stream.seek(0, os.SEEK_END)
    check_size(size, max_bytes, name)
    limit = min(MAX_BYTES, max(EXPANSION_FREE_BYTES, MAX_EXPANSION * size)) if limit_size else max_bytes
    magic = peek_bytes(stream)
    if magic.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(stream)
        check_size(sum(member.file_size for member in archive.infolist()), limit, name)
        if _WORKBOOK_MEMBERS.intersection(archive.namelist()):
            return stream
        members = [member for member in archive.namelist() if not re.search(r"^__MACOSX/|/$", member)]
        if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:
            raise DataError(f"{name} is an archive of {format_list(members)}. Extract it and pass one table.")
        member = archive.open(members[0])
        return _spool_stream(member, name, limit, stack) if limit_size else member
    for prefix, decompress in _DECOMPRESSORS.items():
        if magic.startswith(prefix):
            return _spool_stream(decompress(stream), name, limit, stack) if limit_size else decompress(stream)
    return stream


def _spool_stream(stream: IO[bytes], name: str, limit: int, stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.SpooledTemporaryFile(_BLOCK_BYTES))  # noqa: SIM115
    while block := stream.read(_BLOCK_BYTES):
        copy.write(block)
        check_size(copy.tell(), limit, name)
    return copy


def check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise DataError(
            f"{name} holds more than {limit >> 20:,} MiB. The limit is {MAX_BYTES >> 30} GiB, and "
            f"{MAX_EXPANSION} times its own size for a compressed file. Split it, or keep fewer columns."
        )
