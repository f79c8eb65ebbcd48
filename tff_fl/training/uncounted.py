"""Notices an aggregator that compresses updates after their bytes have been counted."""

import re

from tff_fl.rounds.info import ProcessInfo
from tff_fl.training.parameters import describe_parameters

# TFF's factories that encode. They report no size, and may lie inside any other.
_ENCODERS = re.compile(r"(EncodedSum|EliasGammaEncodedSum|\w*Discretization)Factory")


def compression_remark(info: ProcessInfo) -> str | None:
    if info.privacy:
        return None
    parts = describe_parameters({"aggregator": info.settings.get("aggregator")}).values()
    if not any(_ENCODERS.fullmatch(str(part)) for part in parts):
        return None
    return (
        "bytes_up does not count the aggregator's compression: it is the size of the updates "
        "before it, padded to the whole model. To count compressed bytes, use the rules Quantize "
        "and TopK."
    )
