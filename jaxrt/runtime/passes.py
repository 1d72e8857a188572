"""Rewrites that make a program faster and leave its tensors' values the same, up to float rounding."""

from .program import Program


def optimize(program: Program, platform: str) -> Program:
    return program
