"""The result of a comparison as records, text, JSON and HTML."""
