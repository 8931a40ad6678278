"""Names the format of a file that was given to the wrong reader, from its first bytes."""

import codecs
import re

START_BYTES = 512

_TO_PARQUET = "Save it as Parquet, and use read_parquet."
_TO_JSON_LINES = "Write one object on each line, and use read_jsonl."
# A line of text may start with "ORC" or "PAR1" too, but no control byte follows it.
_BINARY = rb".*[\x00-\x08]"
_FORMATS = {
    rb"PAR1" + _BINARY: "this is a Parquet file. Use read_parquet.",
    rb"PARE" + _BINARY: "this is an encrypted Parquet file. Save it without encryption.",
    rb"ORC" + _BINARY: f"this is an ORC file. {_TO_PARQUET}",
    rb"(ARROW1|FEA1)\x00": f"this is a Feather (Arrow IPC) file. {_TO_PARQUET}",
    rb"\xff\xff\xff\xff...\x00": f"this is an Arrow IPC stream. {_TO_PARQUET}",
    rb"Obj\x01": f"this is an Avro file. {_TO_PARQUET}",
    rb"\x89HDF": f"this is an HDF5 file. {_TO_PARQUET}",
    rb"SQLite format 3\x00": f"this is an SQLite database. {_TO_PARQUET}",
    rb"\x80[\x02-\x05]": f"this is a Python pickle. {_TO_PARQUET}",
    rb"\x93NUMPY": "this is a NumPy file. Load it with np.load, and give fit the array.",
    rb"PK\x03\x04": "this is a zip archive or a spreadsheet. Unpack it, or save it as text.",
    rb"\xd0\xcf\x11\xe0": "this is an Excel workbook or another Office file. Save it as CSV.",
    rb".{257}ustar[\x00 ].*\x00": "this is a tar archive. Unpack it, and name its files.",
    rb"7z\xbc\xaf": "this is a 7z archive. Unpack it, and name its files.",
    rb"\x28\xb5\x2f\xfd": "this file is compressed with zstd. Unpack it.",
    rb"\x04\x22\x4d\x18": "this file is compressed with LZ4. Unpack it.",
    rb"version https://git-lfs": "this is a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"/annex/objects/": "this is a git-annex pointer, not the data. Run `git annex get`.",
    rb"(?i)\s*<(!doctype html|html[\s>])": "this is an HTML page. Download the data itself.",
    rb"\s*<\?xml\s": f"this is an XML file. {_TO_PARQUET}",
    rb"[\s\[]*\{\s*'[^'\n]*'\s*:": (
        "this is Python's printed form of dicts, not JSON Lines. Write each with json.dumps."
    ),
    # An array of objects, and then a line that is one array of values.
    rb"""\s*\[[\s\[]*\{\s*"[^"\n]*"\s*:""": f"this is one JSON array. {_TO_JSON_LINES}",
    rb"""[\s\[]*\[("[^"\n]*"|-?[0-9.]+),[^\n]*\],?\r?(\n|\Z)""": (
        f"this is JSON or JSON Lines of arrays. {_TO_JSON_LINES}"
    ),
}
_JSON_OBJECT = rb"""\s*\{\s*"[^"\n]*"\s*:"""


def describe_format(start: bytes, is_json: bool = False) -> str | None:
    """Returns what kind of file has these first bytes, and what the user should do with it.

    Returns None for plain text and unknown formats, and for JSON Lines if `is_json`.
    """
    if is_tfrecord(start):
        return "this is a TFRecord file. Use tf.data.TFRecordDataset."
    if is_utf16(start):
        start = start.decode("utf-16", "ignore").encode()
    start = start.removeprefix(codecs.BOM_UTF8)
    for pattern, description in _FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            return description
    if not is_json and re.match(_JSON_OBJECT, start):
        return "this is JSON Lines. Use read_jsonl."
    return None


def is_utf16(start: bytes) -> bool:
    """Returns whether a file's first bytes are a UTF-16 byte-order mark."""
    return start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def is_tfrecord(start: bytes) -> bool:
    """Returns whether a file's first bytes are those of a TFRecord file.

    The format has no magic number, but starts with an 8-byte length and its masked CRC-32C.
    """
    crc = _crc32c(start[:8])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    return start[8:12] == masked.to_bytes(4, "little")


def _crc32c(data: bytes) -> int:
    """Returns the CRC-32C (Castagnoli) checksum of a few bytes."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ 0x82F63B78
            else:
                crc >>= 1
    return crc ^ 0xFFFFFFFF
