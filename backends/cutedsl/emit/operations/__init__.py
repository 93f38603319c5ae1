"""The spelling of each operation of a plan. Importing these modules registers them with `printer.spell`."""

from tilec.backends.cutedsl.emit.operations import arithmetic, control_flow, movement, ordering, pipelines, tcgen05

__all__ = ["arithmetic", "control_flow", "movement", "ordering", "pipelines", "tcgen05"]
