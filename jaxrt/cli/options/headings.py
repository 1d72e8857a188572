"""List a command's options under headings in its help."""

from collections.abc import Callable
from typing import Any

import click


def heading(title: str) -> Callable[[Any], Any]:
    """Start a group with the option below this decorator. The command needs `cls=WithHeadings`."""

    def mark(command: Any) -> Any:
        command.__click_params__[-1].heading = title
        return command

    return mark


class WithHeadings(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title, groups = "Options", dict[str, list[tuple[str, str]]]()
        for option in self.get_params(ctx):
            title = getattr(option, "heading", title)
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                groups.setdefault(title, []).append(row)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)
