"""All that decides a client's work, and is the same for every client and round."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from tff_fl.client.optimizers import ClientOptimizer
from tff_fl.client.rule_chain import RuleChain
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import Weights


@dataclasses.dataclass(frozen=True)
class UploadTerms:
    """What the way of combining the updates means for a client. The default is the sparse mean."""

    weighting: str = "examples"
    takes_weights: bool = True
    is_robust: bool = False
    is_padded: bool = False  # To the server's size.
    sends_plain_values: bool = True  # Only then can an upload's bytes be counted.
    has_noise: bool = False
    is_asynchronous: bool = False


@dataclasses.dataclass(frozen=True)
class ClientSetup:
    """The part that a client holds, what it does with it, and the terms on which it answers.

    Attributes:
      optimizer: None if `train` takes no steps.
      train: Takes the place of `ClientWork.train`, and likewise sets the work's `progress`.
      layers: The `LayerChoice` of `train_layers`, if there is one.
      rule_bytes: By tier, the size of what the rules hold at a client. Tracing finds it.
      readers_of_ids: The names of what depends on the client's id in its work, likewise.
    """

    slicer: Slicer
    rules: RuleChain
    optimizer: ClientOptimizer | None
    terms: UploadTerms = UploadTerms()
    train: Callable[[Any], Weights] | None = None
    layers: Any = None
    rule_bytes: dict[int, int] = dataclasses.field(default_factory=dict)
    readers_of_ids: list[str] = dataclasses.field(default_factory=list)

    @property
    def sends_masks(self) -> bool:
        """Whether the server needs to hear which entries a client trained."""
        return self.rules.trains_part and (self.slicer.by_holders or self.terms.is_robust)

    def inputs(
        self, slices: Any, clients: Any, server_states: Any = None, own_states: Any = None
    ) -> Any:
        """A client's arguments, or their types, less the states that no rule has."""
        inputs = collections.OrderedDict(slice=slices, client=clients)
        if self.rules.server_states:
            inputs["server_states"] = server_states
        if self.rules.client_states:
            inputs["own_states"] = own_states
        return inputs
