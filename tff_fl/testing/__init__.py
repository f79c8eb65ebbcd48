"""Holds a rule or a builder of your own to what the built-in ones promise. See docs/rules.md."""

from tff_fl.testing.checks import check_builder, check_rule

__all__ = ["check_builder", "check_rule"]
