"""Reading and writing files: text, whole-or-absent writes, locks and versions."""
