"""The training methods by name. A method is an objective, a token weighting and a source of pairs."""

from dataclasses import dataclass
from typing import Literal

from bmc_platform.errors import UserError, nearest

Weighting = Literal["none", "confidence", "given"]
Source = Literal["original", "bridged", "continued", "weighted"]

OBJECTIVE_SETTINGS = {
    "dpo": ("beta",),
    "ipo": ("tau",),
    "rdpo": ("beta", "alpha"),
    "simpo": ("beta", "gamma"),
    "orpo": ("kappa",),
    "figa": ("figa_a", "figa_b"),
    "sft": (),
}


@dataclass(frozen=True)
class LossConfig:
    beta: float = 0.05
    delta: float = 2.5
    tau: float = 0.1
    alpha: float = 0.05
    gamma: float = 1.0
    kappa: float = 0.5
    figa_a: float = 1.0
    figa_b: float = 0.5
    nll_weight: float = 0.0
    # Whose probabilities give the λ on the reference's term: the printed formula's, or the authors' code's.
    reference_weighting: Literal["policy", "reference"] = "policy"


@dataclass(frozen=True)
class Method:
    objective: str
    weighting: Weighting = "none"
    source: Source = "original"

    @property
    def needs_reference(self) -> bool:
        return self.objective in ("dpo", "ipo", "rdpo")

    @property
    def settings(self) -> tuple[str, ...]:
        """The fields of `LossConfig` that this method's loss depends on."""
        names: list[str] = list(OBJECTIVE_SETTINGS[self.objective])
        if self.weighting != "none":
            names.append("delta")
        if self.weighting == "confidence" and self.needs_reference:
            names.append("reference_weighting")
        if self.objective != "sft":
            names.append("nll_weight")
        return tuple(names)

    @property
    def defaults(self) -> LossConfig:
        # SimPO's β scales a mean over tokens, where the others scale a sum.
        return LossConfig(beta=2.0) if self.objective == "simpo" else LossConfig()


_VARIANTS: dict[str, tuple[Weighting, Source]] = {
    "": ("none", "original"),
    "-bc": ("none", "bridged"),
    "-mc": ("confidence", "original"),
    "-bmc": ("confidence", "bridged"),
}
METHODS = {
    **{
        objective + suffix: Method(objective, *variant)
        for objective in ("dpo", "ipo", "rdpo", "simpo", "orpo")
        for suffix, variant in _VARIANTS.items()
    },
    "dpo-cw": Method("dpo", source="continued"),
    "dpo-ew": Method("dpo", "given", "weighted"),
    "figa": Method("figa", source="bridged"),
}
SFT = Method("sft")


def canonical_name(name: str) -> str:
    """The key in `METHODS`, also for the spellings in the literature, such as R-DPO-BMC."""
    key = name.lower().replace("r-dpo", "rdpo")
    if key not in METHODS:
        raise UserError(f"Unknown method '{name}'. {nearest(key, METHODS)}")
    return key


def parse_method(name: str) -> Method:
    return METHODS[canonical_name(name)]
