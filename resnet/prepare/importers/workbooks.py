"""Excel and OpenDocument workbooks."""

import functools
from pathlib import Path

from resnet.config.build import TableSettings
from resnet.errors import UserError, suggestion
from resnet.prepare.importers.grids import Grid, trimmed
from resnet.prepare.importers.tables import NoImageColumn, open_table
from resnet.records.checks import listing

SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def workbook_grid(file: Path, images: Path, settings: TableSettings, sheet: str | None) -> Grid:
    import python_calamine

    try:
        with file.open("rb") as opened:
            book = python_calamine.CalamineWorkbook.from_filelike(opened)
        if sheet and sheet not in book.sheet_names:
            raise UserError(f"{file} has no sheet {sheet!r}{suggestion(sheet, book.sheet_names)}")
        names = [sheet] if sheet else book.sheet_names
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except python_calamine.CalamineError as error:
        raise UserError(f"{file} is not a workbook that can be read ({error}); save it as CSV, or unpack it") from None
    cells = {name: rows for name, values in sheets.items() if (rows := list(trimmed(enumerate(values, 1))))}
    grids = {name: Grid(file, f"sheet {name!r}", functools.partial(iter, rows)) for name, rows in cells.items()}
    if not grids:
        raise UserError(f"{file} is empty; give the file of labels")
    fitting = [name for name, grid in grids.items() if _names_images(grid, images, settings)] or list(grids)
    if len(fitting) > 1:
        raise UserError(f"{file} has the sheets {listing(fitting, 10)}; choose with --sheet, and with --val_sheet")
    return grids[fitting[0]]


def _names_images(grid: Grid, images: Path, settings: TableSettings) -> bool:
    try:
        open_table(grid, images, settings.image_column)
    except NoImageColumn:
        return False
    return True
