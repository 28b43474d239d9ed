"""Tests of built wheels, which need a vendor's toolchain but not its device."""
