"""What calamine does not report of a sheet: errors, formulas with no result, and numbers shown with leading zeros."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree


class OddCell(NamedTuple):
    row: int
    column: str
    fault: str | None
    width: int
    """How many digits its format pads a number to."""


def column_number(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def odd_cells(path: Path, sheet: str) -> Iterator[OddCell]:
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        content, widths = archive.read(_member(archive, book, sheet)), _padded_styles(archive)
    if not widths and not re.search(rb"""t=["']e["']|<(?:\w+:)?f[ >/]""", content):
        return
    # XlsxWriter stores 0 for every formula, and asks Excel to work them out on loading.
    uncalculated = any(one.get("fullCalcOnLoad") in ("1", "true") for one in book.iterfind("{*}calcPr"))
    for _, element in ElementTree.iterparse(io.BytesIO(content)):
        if element.tag.endswith("}row"):
            for cell in element:
                fault, width = _fault(cell, uncalculated), widths.get(cell.get("s", "0"), 0)
                if (fault or width) and (place := re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))):
                    yield OddCell(int(place[2]), place[1], fault, width if cell.get("t", "n") == "n" else 0)
            element.clear()


def _fault(cell: ElementTree.Element, uncalculated: bool) -> str | None:
    value = cell.findtext("{*}v")
    if cell.get("t") == "e":
        return f"holds the error {value}. Mend its formula, or type a value"
    if cell.find("{*}f") is None or (value == "" and cell.get("t") == "str"):
        return None
    if not value or (uncalculated and value == "0"):
        return "holds a formula with no stored value. Open the workbook in Excel or LibreOffice and save it"
    return None


def _member(archive: zipfile.ZipFile, book: ElementTree.Element, sheet: str) -> str:
    entry = next(one for one in book.iterfind("{*}sheets/{*}sheet") if one.get("name") == sheet)
    link = next(value for name, value in entry.attrib.items() if name.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(one.attrib["Target"] for one in links if one.get("Id") == link)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _padded_styles(archive: zipfile.ZipFile) -> dict[str, int]:
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {one.get("numFmtId"): one.get("formatCode", "") for one in styles.iterfind("{*}numFmts/{*}numFmt")}
    used = (codes.get(one.get("numFmtId"), "") for one in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index): len(code) for index, code in enumerate(used) if re.fullmatch("00+", code)}
