"""Race, the default optimizer. `optimizer.py` reads as the outline of the rest."""

from kit.optimize.race.optimizer import Race

__all__ = ["Race"]
