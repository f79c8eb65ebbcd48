"""The simulated clock: how long clients take, and so who is in each round. See docs/clock.md."""
