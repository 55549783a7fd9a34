"""Upgrades a forecast run from format 2."""

from gatework.runs.migrations.contents import RunContents


def upgrade_from_v2(contents: RunContents) -> RunContents:
    state = dict(contents.state)
    state["roles"] = state["roles"] | {"is_format_2": True}
    # A format-2 network has a smaller covariate head, which reads no adjacent step.
    head = {"covariate_hidden": 16, "covariate_offsets": []}
    members = {
        name: member | {"architecture": member["architecture"] | head} if "architecture" in member else member
        for name, member in state["model"]["members"].items()
    }
    layout = state["model"]["layout"] | {"max_count_mean": 0}
    combiner = state["model"]["combiner"] | {"disagreement_weight": 0}
    state["model"] = state["model"] | {"members": members, "layout": layout, "combiner": combiner}
    return contents._replace(state=state)
