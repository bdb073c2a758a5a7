"""From what the user names (videos, folders, frame folders, list files) to sources with unique keys."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from flowprep.errors import FlowprepError
from flowprep.limits import MAX_LIST_BYTES
from flowprep.video.search import Search, describe_passed_over
from flowprep.video.sources import Place, Source, is_gone, path_of, readable_fingerprint, suffix_of

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")


def find_sources(
    inputs: Iterable[str | os.PathLike[str]], root: str | os.PathLike[str] | None = None, search: Search | None = None
) -> list[Source]:
    """Every source in `inputs`, sorted by key. Keys are paths relative to `root`, or to the input or list's folder."""
    base = None if root is None else os.path.abspath(root)
    if base is not None and not os.path.isdir(base):
        raise FlowprepError(f"--root {root} is not a folder")
    search = search or Search()
    sources: dict[str, Source] = {}
    for given in inputs:
        path = os.path.abspath(given)
        if not os.fspath(given) or is_gone(path):
            raise FlowprepError(f"input {os.fspath(given)!r} does not exist; give videos, folders or list files")
        is_list = suffix_of(path) in LIST_SUFFIXES and not os.path.isdir(path)
        found = list(_listed(path, base, search) if is_list else _given(path, base, search))
        if not found:
            holds = f" (passed over: {describe_passed_over(search.passed_over)})" if search.passed_over else ""
            raise FlowprepError(
                f"no videos in {given}{holds}; give a folder, .tar, .zip or list of "
                "videos (.mp4, .avi, .webm, ...), or of frame folders"
            )
        arguments = (path, "--root", base) if base else (path,)
        for source in found:
            source = source._replace(given=arguments)
            first = sources.setdefault(source.key, source)
            if first.path != source.path and not _same_content(first.place, source.place):
                raise FlowprepError(
                    f"{first.path} and {source.path} would both be stored as {source.key!r}; "
                    "give --root a folder above both"
                )
    return [sources[key] for key in sorted(sources)]


def read_list(path: str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list file that are not blank, trimmed of spaces and enclosing quotes."""
    if os.path.getsize(path) > MAX_LIST_BYTES:
        raise FlowprepError(f"{path} is over {MAX_LIST_BYTES >> 30} GiB, the limit for a list; split it")
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise FlowprepError(f"{path} is not UTF-8 text; save it as UTF-8, one path a line")
            text = line.strip()
            if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
                text = text[1:-1]
            if text.strip(",;\t"):  # a spreadsheet's empty row
                yield number, text


def _given(path: str, root: str | None, search: Search) -> Iterator[Source]:
    """A file is keyed by its name, and so is an archive, ahead of its members' names."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    for found in search.find(path):
        yield Source.at(
            _key(path_of(found), root or (os.path.dirname(path) if path_of(found) == path else folder), root), found
        )


def _listed(path: str, root: str | None, search: Search) -> list[Source]:
    folder, sources, any_exists = root or os.path.dirname(path), [], False
    for number, text in read_list(path):
        places = ((each, os.path.join(base, each)) for base in (folder, os.getcwd()) for each in _spellings(text))
        spelling, listed = next(
            (place for place in places if os.path.exists(place[1])), (None, os.path.join(folder, text))
        )
        any_exists |= spelling is not None
        if not any_exists and _is_heading(text):
            continue
        listed, base = os.path.normpath(listed), folder
        if not root and not os.path.isabs(spelling or text) and not listed.startswith(folder + os.sep):
            # A relative line that leads elsewhere is its own key, which stays the same wherever the data is copied.
            base = listed.removesuffix(re.sub(r"^(\.\./)+", "", os.path.normpath(spelling or text)))
        origin = f"{os.path.basename(path)} line {number}"
        sources += [
            Source.at(_key(path_of(found), base, root), found, origin) for found in search.find(listed) or [listed]
        ]
    if sources and not any_exists:
        raise FlowprepError(f"no path in {path} exists (the first is {sources[0].path}); give --root their folder")
    return sources


def _spellings(text: str) -> Iterator[str]:
    """The line as it is, as Windows or macOS may have written it, and without further columns such as a label."""
    yield text
    text = os.path.expanduser(text.replace("\\", "/"))
    for each in (text, re.sub(r"(\s+-?\d+)+$", "", text), re.split(r"[,;\t]", text)[0].strip("\"' ")):
        yield from (unicodedata.normalize(form, each) for form in ("NFC", "NFD") if each)


def _is_heading(text: str) -> bool:
    """Whether a line above the first path is a title or a row of column names."""
    is_name = text.lower() in ("file", "filename", "name", "path", "video", "videos")
    return not re.search(r"[/\\]|\.\w{2,4}\b", text) and (is_name or re.search(r"[\s,;=]", text) is not None)


def _key(path: str, folder: str, root: str | None) -> str:
    prefix = folder.rstrip(os.sep) + os.sep
    if path.startswith(prefix):
        return path.removeprefix(prefix).replace(os.sep, "/")
    if root is not None:
        raise FlowprepError(f"{path} is not inside --root {root}; give a folder above all inputs")
    # A listed file elsewhere keeps its whole path, which no change to the list can alter.
    return "/".join(Path(path).parts[1:])


def _same_content(first: Place, second: Place) -> bool:
    one, other = readable_fingerprint(first), readable_fingerprint(second)
    return one is not None and other is not None and one.hash == other.hash
