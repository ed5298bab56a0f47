"""The file formats, which docs/files.md describes. The names in its schema are fixed, whatever the classes become."""
