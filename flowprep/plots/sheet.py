"""Drawing the stride × γ sheet: the frame and the legend on the left, and a row of flow for each stride."""

from collections.abc import Sequence

import cv2
import numpy as np

from flowprep.plots.wheel import draw_wheel, flow_colours

_MARGIN, _GAP, _GROUP_GAP, _LINE = 14, 6, 22, 22
_NARROWEST_COLUMN, _LARGEST_WHEEL = 130, 132
_INK, _FAINT, _RULE, _BLANK = (25, 25, 25), (100, 100, 100), (190, 190, 190), (238, 238, 238)
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.48
_GROUPS = ("With dominant motion", "Dominant motion removed")


class Sheet:
    """A row has a cell for each of `gammas`, and the same again with dominant motion removed.

    Parameters
    ----------
    tile : the (width, height) of each picture
    full_px : for each stride, the speed that is drawn in full colour
    derived : for each cell, whether it is marked as derived from stored flow
    has_masks : whether each row ends in its occlusion mask
    """

    def __init__(
        self,
        title: str,
        tile: tuple[int, int],
        strides: Sequence[int],
        gammas: Sequence[float],
        full_px: list[float],
        derived: list[list[bool]],
        has_masks: bool,
    ) -> None:
        self.tile, self.full_px, self.derived = tile, full_px, derived
        column = max(tile[0], _NARROWEST_COLUMN) + _GAP
        group = max(len(gammas) * column, 200) - _GAP + _GROUP_GAP
        left = _MARGIN + max(tile[0], 190) + _GROUP_GAP
        self._xs = [left + side * group + i * column for side in range(2) for i in range(len(gammas))]
        self._ys = [_MARGIN + 4 * _LINE + 4 + row * (tile[1] + _LINE + _GAP) for row in range(len(strides))]
        wheel_top = self._ys[0] + tile[1] + _LINE + _GAP
        bottom = max(self._ys[-1] + tile[1], wheel_top + _LARGEST_WHEEL + 2 * _LINE)
        self._mask_x = left + 2 * group
        right = self._mask_x + column - _GAP if has_masks else self._mask_x - _GROUP_GAP
        self._background = np.full((bottom + _MARGIN, right + _MARGIN, 3), 255, np.uint8)
        page = self._background
        if has_masks:
            y = _MARGIN + 2 * _LINE
            _text(page, "Occlusion", self._mask_x, y)
            cv2.line(page, (self._mask_x, y), (right - 1, y), _RULE)
            _text(page, "black: no match", self._mask_x, y + _LINE)
        _text(page, title, _MARGIN, _MARGIN + _LINE)
        for side, name in enumerate(_GROUPS):
            x, y = left + side * group, _MARGIN + 2 * _LINE
            _text(page, name, x, y)
            cv2.line(page, (x, y), (x + group - _GROUP_GAP - 1, y), _RULE)
        for x, gamma in zip(self._xs, [*gammas, *gammas]):
            _text(page, f"gamma {gamma:g}", x, _MARGIN + 3 * _LINE)
        for y, stride, full in zip(self._ys, strides, full_px):
            _text(page, f"Stride {stride}", left, y)
            _text(page, f"full colour at {full:g} px", left + 84, y, _FAINT)
        _text(page, "Direction and speed", _MARGIN, wheel_top)
        page[wheel_top + 2 :, _MARGIN:][:_LARGEST_WHEEL, :_LARGEST_WHEEL] = draw_wheel(_LARGEST_WHEEL)
        for line, words in enumerate(("Centre: no motion", "Rim: the row's full colour"), 1):
            _text(page, words, _MARGIN, wheel_top + _LARGEST_WHEEL + line * _LINE + 4, _FAINT)

    def draw(
        self,
        caption: str,
        frame: np.ndarray | None,
        rows: list[list[np.ndarray | None]],
        masks: list[np.ndarray | None],
    ) -> np.ndarray:
        """(H, W, 3) RGB, from an RGB frame, each cell's (2, h, w) flow and each row's (h, w) mask, if it has masks.

        What is None is marked as missing.
        """
        page = self._background.copy()
        _text(page, caption, _MARGIN, self._ys[0])
        self._paste(page, _MARGIN, self._ys[0], None if frame is None else self._fitted(frame), "video not found")
        for y, row, full, marks in zip(self._ys, rows, self.full_px, self.derived):
            for x, flow, is_derived in zip(self._xs, row, marks):
                picture = None if flow is None else flow_colours(np.stack([self._fitted(each) for each in flow]), full)
                self._paste(page, x, y, picture, "no flow stored")
                if is_derived and picture is not None:
                    _text(page, "derived", x + _GAP, y + self.tile[1] + 2, _FAINT)
        for y, mask in zip(self._ys, masks):
            picture = None if mask is None else self._fitted(~mask * np.uint8(255))[..., None]
            self._paste(page, self._mask_x, y, picture, "needs both ways")
        return page

    def _fitted(self, image: np.ndarray) -> np.ndarray:
        how = cv2.INTER_AREA if image.shape[1] >= 2 * self.tile[0] else cv2.INTER_LINEAR
        return cv2.resize(image, self.tile, interpolation=how)

    def _paste(self, page: np.ndarray, x: int, y: int, picture: np.ndarray | None, otherwise: str) -> None:
        width, height = self.tile
        page[y : y + height, x : x + width] = _BLANK if picture is None else picture
        if picture is None:
            _text(page, otherwise, x + _GAP, y + (height + _LINE) // 2, _FAINT)
        cv2.rectangle(page, (x - 1, y - 1), (x + width, y + height), _RULE)


def _text(page: np.ndarray, words: str, x: int, bottom: int, colour: tuple[int, int, int] = _INK) -> None:
    plain = words.encode("ascii", "replace").decode()  # OpenCV 4's fonts have no other letters
    cv2.putText(page, plain, (x, bottom - 7), _FONT, _FONT_SCALE, colour, 1, cv2.LINE_AA)
