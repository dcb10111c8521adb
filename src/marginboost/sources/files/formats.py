"""File format detection by signature. File names are not used: standard input has none."""

import re
from pathlib import Path

from marginboost.utils.errors import InputError
from marginboost.utils.files import detect_compression, list_archive_members, open_decompressed

PARQUET = "Parquet"
FEATHER = "Feather"
WORKBOOK = "workbook"
TEXT = "text"

_HEAD_BYTES = 1 << 16  # Large enough for the comments before an ARFF header.
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
_SUPPORTED = {PARQUET: rb"PAR1", FEATHER: rb"ARROW1\0", WORKBOOK: rb"\xd0\xcf\x11\xe0"}
# The signature of each unsupported format, and a reader to suggest.
_UNSUPPORTED = {
    "ARFF": (rb"(?i)(?:\xef\xbb\xbf)?(?:%.*+|\s)*+@relation", "scipy.io.arff.loadarff"),
    "Avro": (rb"Obj\x01", "polars.read_avro"),
    "Feather version 1": (rb"FEA1", "pandas.read_feather"),
    "HDF5": (rb"\x89HDF", "pandas.read_hdf"),
    "HTML or XML": (rb"(?i)\s*<(\?xml|!doctype|html|table)", "pandas.read_html or read_xml"),
    "JSON": (rb'\s*(\[\s*)?(\{\s*"|\[[-\d"])', "pandas.read_json"),
    "LibSVM": (
        rb"(?:#.*\n)*+[-+\d.,]+( qid:\d+)?([ \t]+\d+:[-+\d.eE]+)+ *(#.*)?\r?\n",
        "sklearn.datasets.load_svmlight_file",
    ),
    "MATLAB": (rb"MATLAB \d\.\d MAT", "scipy.io.loadmat"),
    "NumPy": (rb"\x93NUMPY", "numpy.load"),
    "ORC": (rb"ORC[^ -~]", "pandas.read_orc"),
    "pickle": (rb"\x80[\x02-\x05]", "pandas.read_pickle, if you trust it"),
    "R data": (rb"RD[AX]\d\n|X\n\0\0\0", "R"),
    "SAS": (rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}", "pandas.read_sas"),
    "SPSS": (rb"\$FL[23]", "pandas.read_spss"),
    "SQLite": (rb"SQLite format 3\0", "pandas.read_sql"),
    "Stata": (rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01", "pandas.read_stata"),
    "tar, 7z or RAR": (rb"(?s:.{257}ustar)|7z\xbc\xaf|Rar!\x1a", "an archiver"),
}


def read_head(path: Path) -> bytes:
    """Return the first bytes of a file, after decompression."""
    with open_decompressed(path) as stream:
        return bytes(stream.read(_HEAD_BYTES))


def detect_format(path: Path) -> str:
    """Return the format of `path`. If it is unsupported, raise an `InputError` that names it."""
    if _WORKBOOK_MEMBERS & set(list_archive_members(path)):
        return WORKBOOK
    head = read_head(path)
    for name, (signature, reader) in _UNSUPPORTED.items():
        if re.match(signature, head):
            raise InputError(
                f"its format is {name}, which marginboost does not read. Open it with {reader}, "
                "and save the table as Parquet or CSV."
            )
    file_type = next((name for name, magic in _SUPPORTED.items() if re.match(magic, head)), TEXT)
    if file_type != TEXT and (compression := detect_compression(path)):
        raise InputError(f"it is a {file_type} file inside {compression}. Decompress it first.")
    return file_type
