"""Modules that the scripts in launch/ share."""
