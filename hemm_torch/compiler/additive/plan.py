"""The plan of an additive scheme, as users read it."""

from dataclasses import dataclass

from hemm_torch.backends.additive.parameters import AdditiveParameters
from hemm_torch.compiler.plan import Plan, Step, duration, size, table

_HEADER = ["layer", "shape", "algorithm", "add", "plain mul", "operations", "time", "range"]


@dataclass(frozen=True)
class AdditiveStep(Step):
    variant: str
    """The rounds or levels that its algorithm takes."""
    operations: int
    """Additions and doublings of ciphertexts, those within the scalar multiplications included."""

    def cells(self) -> list[str]:
        return [
            " + ".join((self.name, *self.folded)),
            "{} → {}".format(*self.shape),
            f"{self.algorithm} ({self.variant})" if self.algorithm and self.variant else self.algorithm or "-",
            *(f"{count:,}" for count in (self.counts.additions, self.counts.plain_multiplications, self.operations)),
            duration(self.seconds),
            f"{self.range} proved",
        ]


@dataclass(frozen=True, repr=False)
class AdditivePlan(Plan):
    parameters: AdditiveParameters

    def __repr__(self) -> str:
        parameters, schedule, quantization = self.parameters, self.schedules[0], self.quantization
        protection = f"{parameters.security}-bit security" if parameters.security else "INSECURE"
        accuracy = "Exact."
        if quantization:
            accuracy = (
                f"Quantized to {quantization.bits} bits: on the calibration inputs, the error is "
                f"{quantization.error:.2g} of the largest output."
            )
        return (
            f"For {schedule.lanes:,} row{'s' * (schedule.lanes > 1)}\n"
            f"{table([_HEADER, *(step.cells() for step in self.steps)])}\n"
            f"Predicted: server {duration(sum(step.seconds for step in self.steps))}, "
            f"client {duration(schedule.client_seconds)}. "
            f"Ciphertexts: {size(schedule.bytes_up)} up, {size(schedule.bytes_down)} down.\n\n"
            f"{parameters.scheme.upper()} on {self.backend}, {protection}. {parameters.description}, for whole numbers "
            f"up to ±2^{parameters.value_bits}. Public key: {size(self.key_bytes)}.\n{accuracy}"
        )
