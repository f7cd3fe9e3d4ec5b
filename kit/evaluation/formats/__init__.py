"""The file formats behind `kit.examples` and the export of rows."""
