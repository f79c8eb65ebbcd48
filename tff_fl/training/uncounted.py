"""Notices an aggregator that encodes updates after their bytes have been counted."""

import re

from tff_fl.rounds.info import ProcessInfo
from tff_fl.rules import Quantize, TopK
from tff_fl.training.parameters import describe_parameters

# TFF's factories that encode. They report no size, and may lie inside any other.
_ENCODERS = re.compile(r"(EncodedSum|EliasGammaEncodedSum|\w*Discretization)Factory")
_SECURE_SUMS = re.compile(r"Secure\w*Sum(Factory)?")


def compression_remark(info: ProcessInfo) -> str | None:
    if info.privacy:
        return None
    parts = describe_parameters({"aggregator": info.settings.get("aggregator")}).values()
    compresses, is_secure = (
        any(kind.fullmatch(str(part)) for part in parts) for kind in (_ENCODERS, _SECURE_SUMS)
    )
    is_counted = any(isinstance(rule, Quantize | TopK) for rule in info.settings.get("rules", ()))
    if is_counted and (compresses or is_secure):
        return (
            "bytes_up counts the encoding of Quantize or TopK, but the aggregator sends every "
            "entry in its own encoding, so that saving is not real. To measure it, use the mean."
        )
    if not compresses:
        return None
    return (
        "bytes_up does not count the aggregator's compression: it is the size of the updates "
        "before it, padded to the whole model. To count compressed bytes, use the rules Quantize "
        "and TopK."
    )
