"""Upgrades a classify run from format 2."""

from gatework.runs.migrations.contents import RunContents


def upgrade_from_v2(contents: RunContents) -> RunContents:
    """The linear model read one pooled vector of a pretrained encoder."""
    weights = dict(contents.weights)
    if (key := "encoder.pooled_mean") in weights:
        weights[key] = weights[key][None]
    return contents._replace(weights=weights)
