"""One plain function per operator, a file per family. Importing a family registers its operators."""

from . import arithmetic as arithmetic
