"""Writing a store out as the files that other trainers read. docs/export.md describes the formats."""

from flowprep.export.exporting import ExportReport, export

__all__ = ["ExportReport", "export"]
