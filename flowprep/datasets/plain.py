"""The plain CSV: video and label, and optionally split, group and a span."""

import re
from pathlib import Path

from flowprep.columns import LABEL_COLUMNS, VIDEO_COLUMNS
from flowprep.datasets.listing import Builder, Listing, role_in_name, role_of
from flowprep.datasets.text import find_files, number_in, read_table, whole_number_in
from flowprep.errors import FlowprepError
from flowprep.store.annotations import Span
from flowprep.store.matching import Naming

_SYNONYMS = {
    **dict.fromkeys(VIDEO_COLUMNS, "video"),
    **dict.fromkeys(LABEL_COLUMNS, "label"),
    **{f"{who}{id}": "group" for who in ("group", "subject", "person", "actor", "participant") for id in ("", "_id")},
    **dict.fromkeys(("split", "set", "subset", "partition"), "split_1"),
    **{
        f"{word}_{unit}": f"{side}_{meant}"
        for word, side in (("start", "start"), ("end", "end"), ("stop", "end"))
        for meant, units in (("seconds", "seconds second secs sec s time"), ("frame", "frame frames"))
        for unit in units.split()
    },
    "time_start": "start_seconds",
    "time_end": "end_seconds",
}
_SPAN_COLUMNS = "start_seconds and end_seconds, or start_frame and end_frame"


def read_plain(path: Path) -> Listing:
    builder, files = Builder("csv", Naming()), find_files(path, r".*\.[ct]sv")
    for file in files:
        role = role_in_name(file) if len(files) > 1 else None
        for where, row in read_table(file, ("video", "label"), _SYNONYMS):
            if not row["video"] or "\n" in row["video"] + row["label"]:
                raise FlowprepError(f"{where}: " + ("a quote is not closed" if row["video"] else "no video is named"))
            labels = filter(None, (label.strip() for label in re.split(r"[;|]", row["label"])))
            columns = (name for name in row if row[name] and re.fullmatch(r"split_\d+", name))
            splits = {str(int(name.removeprefix("split_"))): role_of(where, row[name]) for name in columns}
            if role and not splits:
                splits = {"1": role}
            builder.add(where, row["video"], labels, splits, _span(where, row), row.get("group") or None)
    return builder.build()


def _span(where: str, row: dict[str, str]) -> Span | None:
    if row.get("start") or row.get("end") or row.get("stop"):
        raise FlowprepError(f"{where}: the span's unit is not stated; call its columns {_SPAN_COLUMNS}")
    given = [name for name in ("start_seconds", "end_seconds", "start_frame", "end_frame") if row.get(name)]
    if not given:
        return None
    if given == ["start_seconds", "end_seconds"]:
        span = Span(number_in(where, given[0], row[given[0]]), number_in(where, given[1], row[given[1]]), "seconds")
    elif given == ["start_frame", "end_frame"]:
        start, end = (whole_number_in(where, name, row[name]) for name in given)
        span = Span(start, end, "frames")
    else:
        raise FlowprepError(f"{where} has {' and '.join(given)}; a span is {_SPAN_COLUMNS}")
    if span.stop <= span.start:
        raise FlowprepError(f"{where}: the span ends at {span.stop:g}, which is not after its start at {span.start:g}")
    return span
