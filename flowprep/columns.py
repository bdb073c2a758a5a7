"""The rows and column names of a table as people save it. Input lists and annotation files share them."""

import csv
import io
import os
import re
from collections.abc import Iterator

from flowprep.errors import FlowprepError

SEPARATORS = ",;\t|"
MOST_TITLE_ROWS = 50
VIDEO_COLUMNS = frozenset(
    ("video", "videos", "path", "file", "filename", "file_name", "filepath", "file_path", "clip")
) | {"video_path", "video_name", "video_file", "video_id"}
LABEL_COLUMNS = frozenset(("label", "labels", "class", "classes", "class_name", "category", "action"))


def column_name(title: str) -> str:
    """A header's cell in lower case, with _ between words."""
    return "_".join(re.findall(r"[a-z]+|\d+", title.lower()))


def separators_in(text: str) -> list[str]:
    """The usual separators, beginning with the one that is commonest in `text`."""
    return sorted(SEPARATORS, key=text[:10_000].count, reverse=True)


def numbered_rows(path: str | os.PathLike[str], text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty: its line number, and its trimmed cells. `path` is for messages."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise FlowprepError(f"{path} line {reader.line_num}: {error}; look for an unclosed quote above it") from None
