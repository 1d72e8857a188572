"""Moved to graph/edit/metadata.py."""

from ..graph.edit.metadata import with_profile_tables as with_profile_tables
