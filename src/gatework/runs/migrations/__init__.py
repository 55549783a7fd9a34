"""Upgrades a run of an older format, in memory, as it is read.

A migration is a pure function of literal keys. It imports no task code, so a rename there cannot change it.
"""

from gatework.runs.migrations import classify, forecast, format2, language, seq2seq, tag
from gatework.runs.migrations.contents import RunContents

# A task that had no format-1 runs needs no entry.
_V1_MIGRATIONS = {
    "caption": seq2seq.upgrade_from_v1,
    "classify": classify.upgrade_from_v1,
    "forecast": forecast.upgrade_from_v1,
    "lm": language.upgrade_from_v1,
    "seq2seq": seq2seq.upgrade_from_v1,
    "tag": tag.upgrade_from_v1,
}


def upgrade_run(task: str, format_version: int, contents: RunContents) -> RunContents:
    """Return `contents`, which `task` saved in `format_version`, in the current format."""
    for source_version, migrations in ((1, _V1_MIGRATIONS), (2, format2.MIGRATIONS)):
        if format_version <= source_version and task in migrations:
            contents = migrations[task](contents)
    return contents
