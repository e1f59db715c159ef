"""Settings that are written only for the models that need them."""

from dataclasses import dataclass

from weightferry.mapping.settings import Carry, Values
from weightferry.model.architecture import DEFAULTS, Architecture


@dataclass(frozen=True)
class CarryIfSet(Carry):
    """A key that older releases lack, so it is left out while its feature has the default."""

    def write(self, architecture: Architecture) -> Values:
        name = self.feature or self.key
        return {} if getattr(architecture, name) == DEFAULTS[name] else super().write(architecture)
