"""Moved to graph/edit/opening.py."""

from ..graph.edit.opening import close_drafts as close_drafts
from ..graph.edit.opening import open_drafts as open_drafts
