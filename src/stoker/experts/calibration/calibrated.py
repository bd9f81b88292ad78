"""The calibration of a running engine: corrected during decode, and saved when the engine closes."""

from dataclasses import dataclass

from stoker.experts.calibration.correction import Apply, Corrector
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.file import Setup, save
from stoker.experts.host import HostExperts


@dataclass
class Calibrated:
    """The calibration that the engine started with, where it is stored, and the corrector that updates it."""

    initial: Calibration
    setup: Setup | None  # None if the calibration holds for this run only, and is not to be saved
    corrector: Corrector | None = None

    @property
    def latest(self) -> Calibration:
        return self.corrector.calibration if self.corrector else self.initial

    def correct_from(self, host: HostExperts, apply: Apply) -> None:
        """Starts correcting the CPU's costs from the times that `host` measures."""
        self.corrector = Corrector(self.initial, host.work, apply)

    def after_decode_step(self) -> None:
        if self.corrector:
            self.corrector.step()

    def close(self) -> None:
        if self.setup and self.latest != self.initial:
            save(self.setup, self.latest)
